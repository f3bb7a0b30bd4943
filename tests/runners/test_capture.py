"""`capture=true`: a step that is replayed from its recorded operators gives the eager numbers."""

import numpy as np
import pytest

from tests.support import EXACT, TINY, assert_same_losses, factory, losses_in, result_in
from twinrun.shared.train.run_folder import load_tensors

STEPS = *EXACT, "train.max_steps=12", "train.batch_size=8", "eval.max_samples=20"
WARMING_UP = "optimizer.scale_with_workers=true", "train.schedule_workers=50"
"""Gives each step another rate."""


def model(name):
    return factory("model.torch", "captured", name)


@pytest.fixture
def replayed(trained):
    """The result of a captured run, once its losses and weights have matched an eager run's."""

    def run(*keys, framework="torch", workers=1):
        keys = *STEPS, *WARMING_UP, *keys
        eager = trained("torch", *keys, workers=workers)
        captured = trained(framework, *keys, "capture=true", workers=workers)
        assert result_in(eager)["execution"] == "eager"
        assert_same_losses(captured, eager)
        actual, expected = (load_tensors(x / "weights.safetensors") for x in (captured, eager))
        for name, value in expected.items():
            np.testing.assert_allclose(actual[name], value, rtol=1e-9, atol=1e-11)
        return result_in(captured)

    return run


@pytest.mark.parametrize("name", ["mnist_cnn", "fashion_cnn", "alexnet_small"])
def test_a_built_in_experiment_is_replayed(replayed, name):
    keys = f"experiment={name}", model("built_in"), f"model.args.name={name}", "data.holdout=null"
    result = replayed(*keys, "train.workers_divide=nothing")
    assert (result["execution"], result["batches_made_on"]) == ("cuda graph", "device")
    assert "execution_note" not in result


@pytest.mark.parametrize(
    "keys",
    [
        "optimizer.name=adamw optimizer.global_clipnorm=0.5",
        "optimizer.name=sgd optimizer.momentum=0.9 optimizer.nesterov=true optimizer.clipnorm=0.1",
        "optimizer.name=rmsprop optimizer.momentum=0.5 trainer.gradient_clip_val=0.1",
        "train.backward_passes=3 model.args.on_device=false",
        "dropout=native",
        "train.batch_size=900 train.epochs=3 train.max_steps=21",  # Each epoch ends short.
    ],
)
def test_a_setting_is_replayed(replayed, keys):
    assert replayed(model("small"), *keys.split())["execution"] == "cuda graph"


@pytest.mark.parametrize(("framework", "workers"), [("lightning", 1), ("torch", 2)])
def test_a_strategy_is_replayed(replayed, framework, workers):
    keys = model("small"), "train.batch_size=450", "train.max_steps=16"
    assert replayed(*keys, framework=framework, workers=workers)["execution"] == "cuda graph"


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_the_fused_adam_is_replayed(trained, precision):
    keys = *STEPS, *WARMING_UP, model("small"), f"precision={precision}"
    captured, eager = (trained("torch", *keys, f"capture={x}", workers=1) for x in (True, False))
    assert result_in(captured)["execution"] == "cuda graph"
    rtol = 1e-5 if precision == "float32" else 1e-2
    np.testing.assert_allclose(losses_in(captured), losses_in(eager), rtol=rtol)


def test_a_captured_run_resumes_either_way(trained):
    keys = *STEPS, *WARMING_UP, model("small")
    first = trained("torch", *keys, "train.max_steps=7", "capture=true", workers=1)
    whole = trained("torch", *keys, "train.max_steps=16", workers=1)
    for capture, execution in ((True, "cuda graph"), (False, "eager")):
        more = f"resume={first}", "train.max_steps=16", f"capture={capture}"
        resumed = trained("torch", *more, workers=1)
        assert result_in(resumed)["execution"] == execution
        assert_same_losses(resumed, whole)


@pytest.mark.parametrize(
    ("key", "why"),
    [
        (factory("optimizer.torch", "captured", "torch_adam"), "is your own"),
        ("trainer.accumulate_grad_batches=3", "accumulate_grad_batches"),
    ],
)
def test_an_update_that_cannot_be_captured_follows_the_graph_eagerly(replayed, key, why):
    result = replayed(model("small"), key)
    assert result["execution"] == "cuda graph, eager update"
    assert why in result["execution_note"]


@pytest.mark.parametrize(
    ("habit", "why"),
    [
        ("counts", "it changes model.calls"),
        ("anneals", "change from step to step, at aten.div"),
        ("carries", "change from step to step, at aten.mul"),
        ("carries_twice", "change from step to step, at aten.mul"),
        ("tallies", "it changes model.tally"),
        ("branches", "reads a tensor's value"),
        ("selects", "depends on the data"),
        ("draws", "Python's random"),
        ("converts", "NumPy's values"),
    ],
)
def test_a_model_that_a_graph_would_train_wrongly_runs_eagerly(replayed, habit, why):
    result = replayed(model("unrepeatable"), f"model.args.habit={habit}")
    assert result["execution"] == "eager"
    assert why in result["execution_note"]
    assert result["execution_note"] in result["notes"]


def test_a_loss_that_counts_its_calls_runs_eagerly(replayed):
    result = replayed(model("small"), factory("loss.torch", "captured", "CountingLoss"))
    assert "it changes loss.calls" in result["execution_note"]


def test_a_capture_that_cuda_refuses_costs_no_step(replayed):
    result = replayed(model("refused_by_cuda"))
    assert result["execution"] == "eager"
    assert "CUDA refused it: operation not permitted" in result["execution_note"]


def test_ddp_is_not_captured(replayed):
    result = replayed(model("small"), framework="torch_ddp", workers=2)
    assert (result["execution"], result["transport"]) == ("eager", "ddp-gloo")
    assert "DDP" in result["execution_note"]


@pytest.mark.parametrize(("framework", "execution"), [("tf", "tf.function"), ("torch", "eager")])
def test_the_cpu_says_that_it_captured_nothing(trained, framework, execution):
    result = result_in(trained(framework, *TINY, "train.max_steps=6", "capture=true", workers=1))
    assert result["execution"] == execution
    assert "does not run on a GPU" in result["execution_note"]


@pytest.mark.parametrize("framework", ["tf", "tf_mirrored"])
def test_a_layer_that_does_not_support_xla_keeps_the_step_out_of_it(trained, framework):
    keys = *TINY, factory("model.tf", "originals", "without_xla"), "train.max_steps=2"
    result = result_in(trained(framework, *keys, "compile=true", workers=1))
    assert result["execution"] == "tf.function"
    assert "the layer no_xla does not support" in result["execution_note"]
