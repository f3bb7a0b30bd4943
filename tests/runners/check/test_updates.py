"""The reference updates as `fit` does: sparse gradients, constraints, clipping and loss scaling.

Also the optimizers beyond the config's, averaging and accumulation, in `check` and through resume.
"""

from dataclasses import replace

import pytest

from tests.support import assert_same_losses, assert_same_weights, factory, losses_in, models
from tests.verdicts import (
    TWO_STEPS,
    assert_fails,
    assert_inconclusive,
    assert_passes,
    given,
    pair,
)
from twinrun.shared.train import checkpoints
from twinrun.shared.train.checkpoints import Checkpoint


def test_a_dense_table_under_adam_fails_unless_accepted(check, data):
    keys = *pair("table", "table"), data["tokens"], TWO_STEPS
    result = check(*keys)
    assert_fails(result, "sparse_updates", "the sparse gradient of words")
    assert "sparse=True" in result["divergence"]["fix"]
    assert_passes(check(*keys, "parity.accept=[sparse_updates]"), "sparse_updates")


def test_accepting_sparse_updates_accepts_nothing_else(check, data):
    keys = *pair("table", "table"), data["tokens"], TWO_STEPS, "parity.accept=[sparse_updates]"
    assert_fails(check(*keys, *given("optimizer", candidate="amsgrad")), "amsgrad")


@pytest.mark.parametrize("candidate", ["table", "sparse_table"])
def test_plain_sgd_is_the_same_either_way(check, data, candidate):
    keys = data["tokens"], TWO_STEPS, *given("optimizer", "sgd", "sgd")
    assert_passes(check(*pair("table", candidate), *keys))


@pytest.mark.parametrize(
    "keys",
    [
        given("optimizer", candidate="adam"),
        ["train.backward_passes=2"],
        ["train.backward_passes=2", "layout.workers=2", "frameworks=[tf,torch,torch_ddp]"],
        ["layout.workers=2", "frameworks=[tf,torch,lightning,torch_ddp,tf_mirrored]"],
    ],
    ids=["one worker", "two passes", "two passes on two workers", "two workers"],
)
def test_a_sparse_table_with_a_keras_exact_optimizer(check, data, keys):
    assert_passes(check(*pair("table", "sparse_table"), data["tokens"], TWO_STEPS, *keys))


@pytest.mark.parametrize("framework", ["tf", "torch"])
def test_two_workers_train_a_table_as_one_does_at_twice_the_batch(warm, data, tmp_path, framework):
    keys = *pair("table", "sparse_table"), data["tokens"], "precision=float64", "optimizer.lr=0.05"
    keys += "optimizer.scale_with_workers=false", "train.max_steps=4"
    for workers in (1, 2):
        layout = f"layout.workers={workers}", f"train.batch_size={16 // workers}"
        out = f"out={tmp_path / str(workers)}"
        warm.command("run", f"framework={framework}", *keys, *layout, out)
    assert_same_losses(tmp_path / "2", tmp_path / "1")


def test_a_constraint_is_inconclusive_unless_accepted(check, data):
    keys = *pair("constrained", "mlp"), data["vectors"], TWO_STEPS
    result = check(*keys)
    assert_inconclusive(result, "constraint on the weights of hidden / body in tf")
    assert "unknown" not in result["summary"]
    assert_passes(check(*keys, "parity.accept=[weight_constraint]"), "weight_constraint")


def test_clipping_in_a_gradient_hook(check, data):
    keys = data["vectors"], TWO_STEPS, *given("optimizer", "clipped_values", "sgd")
    assert_passes(check(*pair("mlp", "clips_in_a_hook"), *keys))
    assert_fails(check(*pair("mlp", "clips_too_late"), *keys), "gradient_hook")
    assert_fails(check(*pair("mlp", "mlp"), *keys), "clipping", "off in torch")


def test_loss_scaling_changes_no_update(check, data):
    keys = *pair("mlp", "mlp"), data["vectors"], TWO_STEPS
    assert_passes(check(*keys, *given("optimizer", "loss_scaled", "sgd")))
    result = check(*keys, *given("optimizer", "loss_scaled", "adam"))
    assert_fails(result, "optimizer rate", "SGD in tf and Adam in torch")


def optimizers(reference=None, candidate=None):
    named = {"optimizer.tf": reference, "optimizer.torch": candidate}
    return [factory(key, "optimizers", name) for key, name in named.items() if name]


def compiled(name):
    return factory("model.tf", "optimizers", name), factory("model.torch", "judged_torch", "mlp")


def test_a_compiled_adamax_is_matched(check, data):
    result = check(*compiled("compiled_adamax"), data["vectors"], TWO_STEPS)
    assert_passes(result)
    assert "PyTorch's optimizer (matched to Keras's Adamax)" in result["scope"]["ours"]


def test_a_compiled_optimizer_that_averages_and_accumulates_is_matched(check, data):
    keys = *compiled("compiled_with_everything"), data["vectors"]
    result = check(*keys)
    assert_inconclusive(result, "use_ema")  # The port's own optimizer was not seen.
    assert result["steps"] == 6
    assert check(*keys, "parity.accept=[weight_averaging]")["verdict"] == "pass"


@pytest.mark.parametrize(
    ("name", "kinds", "words"),
    [
        ("adamax", "optimizer_epsilon", "0.001, added to the gradient inside the maximum"),
        ("nadam", "optimizer_epsilon momentum_decay", "momentum_decay of 1 in tf and 0.004"),
        ("adagrad", "optimizer_epsilon initial_accumulator_value", "outside the root"),
    ],
)
def test_how_pytorchs_own_class_differs_is_named(check, data, name, kinds, words):
    keys = *pair("mlp", "mlp"), data["vectors"], *optimizers(f"keras_{name}", f"native_{name}")
    result = check(*keys)
    assert_fails(result, kinds, words)
    assert result["divergence"]["stage"] in ("update", "state")
    result = check(*keys, "parity.accept=[optimizer_epsilon]")
    if others := kinds.removeprefix("optimizer_epsilon").strip():
        assert_fails(result, others)
    else:
        assert_passes(result, "optimizer_epsilon")


def test_pytorchs_nadam_can_be_set_to_keras_formula(check, data):
    keys = optimizers("keras_nadam", "native_nadam_as_keras")
    assert_passes(check(*pair("mlp", "mlp"), data["vectors"], *keys))


def test_the_average_is_compared(check, data):
    keys = *pair("mlp", "mlp"), data["vectors"], TWO_STEPS
    assert_passes(check(*keys, *optimizers("keras_averaged", "our_averaged")))
    result = check(*keys, *optimizers("keras_averaged", "our_slower_average"))
    assert_fails(result, "ema_momentum", "0.8 in tf and 0.9 in torch")
    assert result["divergence"]["tensor"].endswith("/average")


def test_an_averages_rounding_does_not_add_up_in_the_soak_test(check, data):
    keys = *pair("mlp", "mlp"), data["vectors"], TWO_STEPS
    keys += (*optimizers("keras_always_overwriting", "our_always_overwriting"),)
    assert check(*keys, "precision=float32")["verdict"] == "pass"


def test_an_optimizer_without_an_average_leaves_a_doubt(check, data):
    keys = *pair("mlp", "mlp"), data["vectors"], TWO_STEPS
    keys += (*optimizers("keras_overwriting", "our_adamax"),)
    assert_inconclusive(check(*keys), "use_ema")
    assert_passes(check(*keys, "parity.accept=[weight_averaging]"), "weight_averaging")


@pytest.fixture
def run(warm, tmp_path):
    """Trains up to a step, or goes on with a run of that name."""

    def until(step, name, *keys):
        folder = tmp_path / name
        start = f"resume={folder}" if folder.exists() else "precision=float64"
        warm.command("run", start, *keys, f"train.max_steps={step}", f"out={folder}")
        return folder

    return until


@pytest.mark.parametrize(
    ("framework", "stop", "both", "samples"),
    [
        ("tf", 3, pair("mlp", "mlp"), "vectors"),
        ("torch", 1, pair("mlp", "mlp"), "vectors"),
        ("torch", 5, models("lstm", "Lstm"), "tokens"),  # Its bias is a sum of two tensors.
    ],
)
def test_a_run_resumes_exactly_between_two_updates(run, data, framework, stop, both, samples):
    keys = *both, data[samples], f"framework={framework}"
    keys += (*optimizers("keras_everything", "our_everything"),)
    run(stop, "parts", *keys)
    assert_same_weights(run(8, "parts"), run(8, "whole", *keys))


@pytest.mark.parametrize(
    ("first", "second", "reference", "candidate"),
    [
        ("torch", "tf", "keras_everything", "our_everything"),
        ("tf", "torch", "keras_everything", "our_everything"),
        ("tf", "torch", "keras_nadam", "native_nadam_as_keras"),
    ],
)
def test_nadam_is_handed_over_with_the_product_of_its_momenta(
    warm, run, data, tmp_path, first, second, reference, candidate
):
    keys = *pair("mlp", "mlp"), data["vectors"], *optimizers(reference, candidate)
    half = run(3, "half", *keys, f"framework={first}")
    handed = tmp_path / "handed"
    to_the_end = "train.max_steps=6", f"out={handed}"
    warm.command("run", f"resume={half}", f"framework={second}", *to_the_end)
    expected = losses_in(run(6, "half"))
    # PyTorch's own class does not round its constants to float32, as Keras does.
    rtol = 1e-6 if candidate.startswith("native") else 1e-9
    assert losses_in(handed) == pytest.approx(expected, rel=rtol)


def as_released_by_keras(state):
    """The averages are the optimizer's variables from number 2 on, and the moments follow."""
    weights = [f"dense_{number}/{role}" for number in (1, 2) for role in ("kernel", "bias")]
    slots = [f"{name}/average" for name in weights]
    slots += [f"{name}/{slot}" for name in weights for slot in ("momentum", "norm")]
    native = {f"tf/optimizer/{n}": state.optimizer[slot] for n, slot in enumerate(slots, 2)}
    return replace(state, optimizer={}, optimizer_kind="Keras's Adamax", native=native)


def as_released_by_pytorch(state):
    return replace(state, optimizer={}, optimizer_kind="PyTorch's Adamax")


@pytest.mark.parametrize(
    ("framework", "as_released"), [("tf", as_released_by_keras), ("torch", as_released_by_pytorch)]
)
def test_a_checkpoint_with_native_names_alone_resumes(run, data, framework, as_released):
    keys = *pair("mlp", "mlp"), data["vectors"], f"framework={framework}"
    keys += (*optimizers("keras_overwriting", "native_adamax"),)
    parts = run(3, "parts", *keys)
    saved = Checkpoint.open(checkpoints.in_folder(parts)[-1])
    Checkpoint(as_released(saved.state), saved.progress).save(parts)
    assert_same_weights(run(6, "parts"), run(6, "whole", *keys))
