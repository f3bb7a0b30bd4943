"""Every planted fault is caught, located and named, and nothing else is blamed."""

import pytest

from tests.support import SGD, factory, models


def faulty(name, original="net"):
    return models(original, name, "faulty")


def optimizer(candidate, reference=None):
    original = [factory("optimizer.tf", "originals", reference)] if reference else []
    return *original, factory("optimizer.torch", "faulty", candidate)


def assert_caught(result, where, kinds, words=""):
    found = result["divergence"]
    assert result["verdict"] == "fail"
    assert f"{found['step']} {found['stage']} {found['layer']}" == where, result["summary"]
    assert sorted({cause["kind"] for cause in found["causes"]}) == sorted(kinds.split())
    assert words in found["cause"]
    assert found["fix"]


IN_THE_MODEL = {
    "batchnorm_epsilon": ("1 forward batch_norm_1", "batchnorm_epsilon", "0.001 in tf and 1e-05"),
    "batchnorm_momentum": ("1 statistics batch_norm_1", "batchnorm_momentum", "0.01 in torch"),
    "batchnorm_unbiased": ("1 statistics batch_norm_1", "batchnorm_variance", "unbiased in torch"),
    "batchnorm_defaults": (
        "1 forward batch_norm_1",
        "batchnorm_epsilon batchnorm_momentum batchnorm_variance",
    ),
    "batchnorm_by_hand": (
        "1 statistics batch_norm_1",
        "batchnorm_momentum batchnorm_variance",
        "0.9 in torch",
    ),
    "layernorm_epsilon": ("1 forward layer_norm_1", "layernorm_epsilon"),
    "symmetric_padding": ("1 forward conv_1", "padding", "[[0, 1], [0, 1]] in tf"),
    "padded_on_the_wrong_side": ("1 forward conv_1", "padding"),
    "pooling_counts_padding": ("1 forward dense_1", "pooling_padding"),
    "max_for_average": ("1 forward dense_1", "pooling", "max pooling 3x3 stride 1x1 in torch"),
    "approximate_gelu": ("1 forward dense_2", "activation", "gelu(tanh) in torch"),
    "dropout_rate": ("1 forward dense_1", "dropout_rate", "0.2 in tf and 0.8 in torch"),
    "dropout_missing": ("1 forward dense_1", "dropout_missing", "only tf"),
    "dropout_in_evaluation": ("1 evaluation model", "dropout_in_evaluation"),
    "softmax_twice": ("1 loss loss", "loss", "softmax applied twice in torch"),
    "doubled": ("1 forward dense_2", "scale", "scaled by 2 in torch"),
    "detached": ("1 gradient layer_norm_1", "no_gradient"),
    "frozen": ("1 update conv_1", "frozen", "frozen in torch only"),
    "not_a_number": ("1 forward dense_2", "not_finite"),
    "slightly_bent": ("1 forward dense_2", "unknown"),
    "bent_backward": ("1 gradient layer_norm_1", "unknown"),
}


@pytest.mark.parametrize("name", IN_THE_MODEL)
def test_fault_in_the_model(check, name):
    assert_caught(check(*faulty(name)), *IN_THE_MODEL[name])


IN_THE_OPTIMIZER = {
    "adam": ("1 update conv_1", "optimizer_epsilon", "1e-08, added after the bias correction"),
    "adam_with_keras_epsilon": ("1 update conv_1", "optimizer_epsilon", "1e-07, added after"),
    "adam_too_fast": ("1 update conv_1", "optimizer_epsilon rate", "0.002 in torch"),
    "adam_beta": ("1 update conv_1", "optimizer_decay_rates", "beta_2 is 0.999 in tf and 0.99"),
    "adam_for_the_head_only": ("1 update conv_1", "not_optimized"),
    "sgd": ("1 update conv_1", "optimizer rate", "Adam in tf and SGD in torch"),
}


@pytest.mark.parametrize("name", IN_THE_OPTIMIZER)
def test_fault_in_the_optimizer(check, name):
    assert_caught(check(*models(), *optimizer(name)), *IN_THE_OPTIMIZER[name])


AGAINST_A_KERAS_OPTIMIZER = {
    "adadelta": ("1 update conv_1", "optimizer_decay_rates optimizer_epsilon rate", "0.9 in torch"),
    "rmsprop": ("1 update conv_1", "optimizer_decay_rates optimizer_epsilon", "outside the root"),
    "momentum_with_decay": ("2 update conv_1", "sgd_momentum"),
    "momentum_with_late_drop": ("101 schedule optimizer", "sgd_momentum"),
}


@pytest.mark.parametrize("name", AGAINST_A_KERAS_OPTIMIZER)
def test_defaults_and_formulas_that_differ(check, name):
    assert_caught(check(*models(), *optimizer(name, name)), *AGAINST_A_KERAS_OPTIMIZER[name])


def test_schedule_that_differs_long_after_the_checked_steps(check):
    result = check(*models(), *optimizer("drop_too_late", "momentum_with_late_drop"))
    assert_caught(result, "101 schedule optimizer", "schedule", "0.005 in tf and 0.05 in torch")


def test_weight_decay_added_to_the_gradient(check):
    result = check(*models("tiny", "tiny"), "optimizer.weight_decay=0.01", "semantics=native")
    words = "0.01, decoupled, in tf and 0.01, added to the gradient, in torch"
    assert_caught(result, "1 update dense_1", "optimizer_epsilon weight_decay", words)


@pytest.mark.parametrize(("name", "has"), [("half_the_decay", "a decay of 0.01"), ("sgd", "none")])
def test_l2_penalty_without_twice_the_decay(check, name, has):
    result = check(*models("net_with_l2"), *SGD, *optimizer(name))
    words = f"/ head.0, which is a weight decay of 0.02; torch has {has}"
    assert_caught(result, "1 gradient dense_1", "l2_penalty", words)
    assert "L2 penalty of 0.01 on the kernel of dense" in result["divergence"]["cause"]


def test_clipping_over_all_tensors(check):
    candidate = factory("optimizer.torch", "faithful", "clipped_globally")
    result = check(*models("tiny", "tiny"), *SGD, "optimizer.clipnorm=0.1", candidate)
    assert_caught(result, "1 update dense_1", "clipping", "(global_clipnorm) to 0.1 in torch")


def test_clipping_that_ordinary_gradients_never_reach(check):
    result = check(*models("tiny", "tiny"), *SGD, "optimizer.clipnorm=100", *optimizer("sgd"))
    assert_caught(result, "5 update dense_1", "clipping", "off in torch")


def test_a_cap_that_no_activation_reaches_yet(check):
    assert_caught(
        check(*models("capped", "tiny")), "5 settings dense_2", "activation", "relu6 in tf"
    )


def test_a_weight_decay_smaller_than_adams_rounding(check):
    result = check(*models("tiny", "tiny"), *optimizer("unscaled", "slight_decay"))
    assert_caught(result, "5 settings dense_1", "weight_decay", "1e-05, decoupled, in tf and off")
    assert "exclude_from_weight_decay" in result["divergence"]["fix"]


def test_summed_loss(check):
    result = check(*models(), factory("loss.torch", "faulty", "summed_loss"))
    assert_caught(result, "1 loss loss", "loss", "summed and not averaged")


def test_label_smoothing_on_one_side(check):
    result = check(*models(), factory("loss.torch", "faithful", "smoothed"))
    assert_caught(result, "1 loss loss", "loss", "label smoothing 0.1 in torch")


def test_squared_error_that_broadcasts(check, datasets):
    loss = factory("loss.torch", "faulty", "broadcast_loss")
    result = check(*models("regressor", "regressor"), datasets["regression"], loss)
    assert_caught(result, "1 loss loss", "loss", "broadcast")


def test_reshape_with_height_and_width_exchanged(check):
    assert_caught(check(*faulty("ReshapedWidthFirst", "decoder")), "1 forward conv_1", "order")


@pytest.mark.parametrize(
    ("name", "original", "expected"),
    [
        ("two_biases", "lstm", ("1 update lstm_1", "lstm_bias", "second bias")),
        ("padding_index", "lstm", ("1 gradient embedding_1", "padding_idx")),
        ("StackedWithoutDropout", "stacked", ("5 settings gru_2", "dropout_rate", "0.2 in tf")),
        ("OneHead", "Transformer", ("1 forward attention_1", "heads", "2 in tf and 1 in torch")),
    ],
)
def test_fault_in_a_sequence_model(check, datasets, name, original, expected):
    assert_caught(check(*faulty(name, original), datasets["tokens"]), *expected)


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (faulty("not_reduced"), ("1 gradient dense_2", "not_reduced")),
        (faulty("summed"), ("1 gradient dense_2", "summed")),
        (faulty("same_shard"), ("1 batch batch", "same_shard")),
        ((*models(), *optimizer("no_warm_up")), ("1 update conv_1", "warm_up")),
        (
            (*models(), *optimizer("unscaled"), "optimizer.warmup_epochs=0"),
            ("1 update conv_1", "rate_scaling"),
        ),
    ],
    ids=["not reduced", "summed", "same shard", "warm-up", "rate scaling"],
)
def test_fault_with_two_workers(check, arguments, expected):
    assert_caught(check(*arguments, "layout.workers=2", "train.max_steps=2"), *expected)
