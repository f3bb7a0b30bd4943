"""The frameworks train the same: real Horovod, real DDP, two processes, real digits."""

import numpy as np
import pytest

from tests.support import (
    EXACT,
    FRAMEWORKS,
    SAMPLE,
    assert_same_losses,
    factory,
    losses_in,
    models,
    result_in,
)
from twinrun.shared.errors import RunError
from twinrun.shared.train.run_folder import load_tensors

EXPERIMENTS = {
    "mnist_cnn": ("train.max_steps=20", "train.batch_size=16"),
    # 601 digits are left to train on, so step 19 is a short batch that does not split evenly.
    "fashion_cnn": ("train.max_steps=20", "train.batch_size=16", "data.holdout=5399"),
    "alexnet_small": ("train.max_steps=5",),
}
TRANSPORTS = {
    "torch": "horovod-gloo",
    "lightning": "ddp-gloo",
    "torch_ddp": "ddp-gloo",
    "tf_mirrored": "mirrored-copies",
}


@pytest.mark.parametrize("framework", TRANSPORTS)
@pytest.mark.parametrize("experiment", EXPERIMENTS)
def test_losses_agree_with_keras_at_every_step(trained, experiment, framework):
    arguments = f"experiment={experiment}", *EXACT, *EXPERIMENTS[experiment]
    keras, port = trained("tf", *arguments), trained(framework, *arguments)
    assert_same_losses(port, keras)
    assert result_in(port)["transport"] == TRANSPORTS[framework]
    for what in ("weights.safetensors", "checkpoints/step-*"):
        reference, candidate = (load_tensors(max(each.glob(what))) for each in (keras, port))
        assert reference.keys() == candidate.keys()
        for name in reference:
            np.testing.assert_allclose(
                candidate[name], reference[name], rtol=0, atol=1e-9, err_msg=name
            )


HALVED = "experiment=mnist_cnn", *EXACT, "train.max_steps=20", "optimizer.scale_with_workers=false"


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_two_workers_at_64_match_one_at_128(trained, framework):
    one = trained("torch", *HALVED, "train.batch_size=128", workers=1)
    assert_same_losses(trained(framework, *HALVED, "train.batch_size=64"), one)


@pytest.mark.parametrize(
    ("framework", "sabotage"),
    [
        ("tf", factory("model.tf", "originals", "without_allreduce")),
        ("torch", factory("model.torch", "faulty", "without_allreduce")),
        ("lightning", factory("model.torch", "faulty", "without_ddp")),
        ("torch_ddp", factory("model.torch", "faulty", "without_ddp")),
        ("tf_mirrored", factory("model.tf", "originals", "without_mirrored_allreduce")),
    ],
    ids=[*FRAMEWORKS, "torch_ddp", "tf_mirrored"],
)
def test_without_the_allreduce_the_losses_part_and_the_run_fails(
    trained, forked, tmp_path, framework, sabotage
):
    arguments = *HALVED, "train.batch_size=64", "train.max_steps=3", "layout.workers=2"
    with pytest.raises(RunError, match="workers ended with different weights"):
        forked.command("run", f"framework={framework}", *arguments, sabotage, f"out={tmp_path}")
    right = losses_in(trained("torch", *HALVED, "train.batch_size=128", workers=1))
    assert losses_in(tmp_path)[2] != pytest.approx(right[2], rel=1e-4)


def test_a_worker_left_empty_by_a_short_batch_counts_for_nothing(trained):
    arguments = (
        *models("tiny", "tiny"),
        *EXACT,
        "data.holdout=5983",
        "optimizer.scale_with_workers=false",
    )
    one = trained("torch", *arguments, "train.batch_size=16", workers=1)
    assert_same_losses(trained("torch", *arguments, "train.batch_size=8"), one)


@pytest.mark.parametrize("workers", [1, 2])
@pytest.mark.parametrize("experiment", EXPERIMENTS)
def test_check_passes_the_built_in_experiments(check, experiment, workers):
    every = f"frameworks=[{','.join(FRAMEWORKS)}]"
    layout = f"layout.workers={workers}", "train.batch_size=8", "train.max_steps=3"
    result = check(f"experiment={experiment}", SAMPLE, every, *layout)
    assert result["verdict"] == "pass", result["summary"]


@pytest.mark.parametrize("side", ["tf", "torch"])
@pytest.mark.parametrize(
    ("experiment", "count"),
    [("mnist_cnn", 1_199_882), ("fashion_cnn", 435_306), ("alexnet", 78_967_410)],
)
def test_parameter_counts(warm, tmp_path, side, experiment, count):
    assert warm.describe(side, tmp_path, f"experiment={experiment}", SAMPLE).weight_count == count


def test_alexnets_l2_option_is_the_same_penalty_on_both_sides(check):
    result = check("experiment=alexnet_small", SAMPLE, "model.args.l2=0.01", "train.max_steps=1")
    assert result["verdict"] == "pass", result["summary"]
    assert not any("penalty" in note for note in result["notes"])
