"""The kinds of model that people have, ported as they would port them."""

import re

import numpy as np
import pytest

from tests.verdicts import TWO_STEPS, application, assert_fails, assert_inconclusive
from twinrun.shared.errors import InputError

RIGHT_PORTS = {
    "two inputs, with sample weights": ("ratings", "recommender", "Recommender"),
    "an unreduced loss": ("ratings", "recommender", "Recommender", "each_squared_error"),
    "inputs by name": ("named_ratings", "recommender", "Recommender"),
    "class weights": ("class_weighted", "mlp", "mlp", "weighted_as_in_keras"),
    "class weights for an unreduced loss": ("class_weighted", "mlp", "mlp", "each_entropy"),
    "class weights in an unreduced loss": ("class_weighted", "mlp", "mlp", "each_weighted_entropy"),
    "soft labels": ("soft_labels", "soft", "mlp"),
    "multi-hot labels": ("multi_hot", "multi_label", "mlp"),
    "two heads": ("two_targets", "two_heads", "two_heads", "both_losses"),
    "two heads by name": ("named_targets", "two_heads", "named_heads"),
    "tied weights": ("padded_text", "gpt", "Gpt", "token_entropy"),
    "a class for each pixel": ("segmented", "unet", "UNet", "pixel_entropy"),
    "a masked loss": ("padded_text", "tagger", "tagger", "masked_by_hand"),
    "a fused qkv for attention": ("wide_series", "attention", "fused_qkv"),
    "a qkv fused by head for attention": ("wide_series", "attention", "fused_by_head"),
    "three Linears for attention": ("wide_series", "attention", "three_linears"),
    "a fused qkv for three Dense": ("wide_series", "three_dense", "fused_qkv"),
    "attention for three Dense": ("wide_series", "three_dense", "multihead"),
    "three Linears for a fused Dense": ("wide_series", "fused_dense", "three_linears"),
    "attention for a fused Dense": ("wide_series", "fused_dense", "multihead"),
    "TransformerEncoderLayer": ("wide_series", "encoder_layer", "encoder_layer"),
    "a parameter for an embedding": ("wide_series", "positions", "positions"),
    "a shared layer": ("vectors", "siamese", "siamese"),
    "as many steps as channels": ("square_series", "conv1d", "conv1d"),
    "volumes": ("volumes", "conv3d", "conv3d"),
    "channels_first": ("channels_first_pictures", "channels_first", "channels_first"),
    "channels_first, flattened as it is": (
        *("channels_first_pictures", "channels_first_flattened_as_it_is", "channels_first"),
    ),
    "a convolution for a Dense": ("pictures", "pointwise", "pointwise"),
    "instance norm, PReLU, SimpleRNN and RMSNorm": ("series", "small_layers", "small_layers"),
    "a convolution for a Dense on patches": ("pictures", "patches", "patches"),
    "Linears for a custom layer's weights": ("wide_series", "custom_weights", "custom_weights"),
    "random integers": ("vectors", "jittered", "jittered"),
    "Gaussian noise": ("pictures", "noisy", "noisy"),
    "Bernoulli for dropout": ("vectors", "depth_by_dropout", "depth_by_bernoulli"),
    "uniform for dropout": ("vectors", "depth_by_dropout", "depth_by_uniform"),
    "Bernoulli for uniform": ("vectors", "depth_by_uniform", "depth_by_bernoulli"),
    "a VAE by train_step": ("no_target", "vae", "vae", "vae_loss"),
    "a VAE by add_loss": ("no_target", "vae_by_add_loss", "vae", "vae_loss"),
    "compute_loss": ("vectors", "steps.by_compute_loss", "dropping_mlp", "confidence_penalty"),
    "train_step and training_step": (
        "vectors",
        "steps.by_train_step",
        "lightning.ConfidencePenalty",
    ),
    "a training_step alone": ("ratings", "recommender", "lightning.Recommender"),
}

FAULTS = {
    "the weights' sum as the divisor": (
        ("class_weighted", "mlp", "mlp", "weighted_entropy"),
        ("loss", "divided by the sum of the weights in torch"),
    ),
    "no sample weights": (
        ("ratings", "recommender", "Recommender", "squared_error"),
        ("loss", "without the weights in torch"),
    ),
    "no loss weight": (
        ("two_targets", "two_heads", "two_heads", "both_losses_unweighted"),
        ("loss_weights", "[1, 0.3] in tf and [1, 1] in torch"),
    ),
    "no ignore_index": (
        ("padded_text", "gpt", "Gpt", "entropy_with_padding"),
        ("loss", "leaves out label 0 in tf"),
    ),
    "tied in Keras only": (("text", "gpt", "untied_gpt"), ("tied_weights", "in tf only")),
    "tied in PyTorch only": (("text", "untied_gpt", "Gpt"), ("tied_weights", "in torch only")),
    "shared in Keras only": (("vectors", "siamese", "two_towers"), ("tied_weights", "in tf only")),
    "RMSNorm's epsilon": (
        ("series", "small_layers", "another_rms_epsilon"),
        ("rmsnorm_epsilon", "1e-06 in tf and 0.001 in torch"),
    ),
    "no noise": (
        ("pictures", "noisy", "noiseless"),
        ("dropout_missing", "only tf has normal draw 2"),
    ),
    "noise that repeats": (("pictures", "noisy", "repeating_noise"), ("dropout_seed",)),
    "whole-number targets that broadcast": (
        ("vectors", "ratings_by_features", "one_column", "squared_error"),
        ("loss", "broadcast"),
    ),
    "a clamp in a step that returns no outputs": (
        ("multi_hot", "multi_label", "lightning.ClampsItsProbabilities"),
        ("loss", "sure of its outputs"),
    ),
    "more noise": (("pictures", "noisy", "noisier"), ("unknown",)),
    "another VAE loss": (("no_target", "vae", "vae", "half_the_divergence"), ("unknown",)),
    "another loss than compute_loss": (
        ("vectors", "steps.by_compute_loss", "dropping_mlp", "plain_entropy"),
        ("loss", "a formula of its own in tf and cross-entropy in torch"),
    ),
    "another training_step": (("vectors", "steps.by_train_step", "lightning.NoPenalty"), ("loss",)),
    "no packing": (
        ("padded_sentences", "masked_gru", "unmasked_gru"),
        ("mask", "no mask in torch"),
    ),
    "an unmasked mean": (("padded_sentences", "masked_mean", "unmasked_mean"), ("mask",)),
    "a bidirectional last step": (
        ("series", "bidirectional", "last_step"),
        ("bidirectional_last_step",),
    ),
    "no batch_first": (("series", "bidirectional", "time_first"), ("batch_first",)),
    "training=False on a base": (
        ("vectors", "frozen_base", "dropping_mlp"),
        ("dropout_switched_off", "top_dropout does not drop in tf"),
    ),
}


@pytest.mark.parametrize("kind", RIGHT_PORTS)
def test_a_right_port(check, kind):
    result = check(*application(*RIGHT_PORTS[kind]), TWO_STEPS)
    assert result["verdict"] == "pass", result["summary"]
    assert result["precision"] == "float64"


@pytest.mark.parametrize("kind", FAULTS)
def test_a_fault_is_named(check, kind):
    keys, expected = FAULTS[kind]
    assert_fails(check(*application(*keys), TWO_STEPS), *expected)


def test_every_padding_is_named_in_one_round(check):
    result = check(*application("pictures", "strided", "strided"), TWO_STEPS)
    assert_fails(result, "padding pooling_padding")
    convolutions, transposed, pooling = (each["words"] for each in result["divergence"]["causes"])
    assert "/ 0, " in convolutions
    assert "/ 2 is [[0, 1], [0, 1]] in tf and [[1, 1], [1, 1]] in torch" in convolutions
    assert "/ 1 takes off each end of its output is [[0, 1], [0, 1]] in tf" in transposed
    assert "is 0+1 x 0+1 in tf and 1+0 x 1+0 in torch" in pooling


def test_where_no_cause_fits_each_sides_operations_are_shown(check):
    result = check(*application("vectors", "shifted", "shifted"), TWO_STEPS)
    assert_fails(result, "unknown")
    keras, torch = result["divergence"]["fix"].splitlines()[1:]
    assert re.fullmatch(
        r" +tf: Square \(keras_models.py:(\d+)\), Add \(keras_models.py:\1\)", keras
    )
    assert re.fullmatch(
        r" +torch: abs \(torch_models.py:(\d+)\), add \(torch_models.py:\1\)", torch
    )


@pytest.mark.parametrize(
    ("reference", "candidate", "words"),
    [
        ("steps.shrinking", "lightning.ConfidencePenalty", "kernel without self.optimizer"),
        ("steps.annealing", "lightning.ConfidencePenalty", "self.optimizer.iterations"),
        (
            "steps.setting_its_rate",
            "lightning.ConfidencePenalty",
            "sets self.optimizer.learning_rate",
        ),
        ("steps.warming_up", "lightning.ConfidencePenalty", "self.optimizer.iterations"),
        ("steps.by_train_step", "lightning.ChangesLateInAnEpoch", "changes with batch_idx"),
        ("steps.by_train_step", "lightning.Anneals", "self.current_epoch"),
    ],
)
def test_a_step_that_does_more_than_a_check_sees_is_no_pass(check, reference, candidate, words):
    assert_inconclusive(check(*application("vectors", reference, candidate), TWO_STEPS), words)


def test_the_layout_can_be_set(check):
    keys = *application("square_series", "conv1d", "conv1d"), TWO_STEPS
    assert check(*keys, "model.channels=stored")["verdict"] == "fail"
    assert check(*keys, "model.channels=first")["verdict"] == "pass"


def test_resnet50s_real_differences_fit_on_a_screen(compare, tmp_path):
    np.savez(tmp_path / "pictures.npz", x=np.zeros((20, 32, 32, 3)), y=np.arange(20) % 10)
    _, *models, _ = application("", "resnet50", "resnet50")
    with pytest.raises(InputError) as raised:
        compare(*models, f"data.path={tmp_path}/pictures.npz")
    said = str(raised.value)
    assert len(said.splitlines()) < 24
    for difference in (
        "conv bias: present in tf and absent in torch",
        "conv strides: 2x2 in tf and 1x1 in torch",
        "conv strides: 1x1 in tf and 2x2 in torch",
        "batch_norm epsilon: 1.001e-05 in tf and 1e-05 in torch",
        "batch_norm momentum: 0.99 in tf and 0.9 in torch",
    ):
        assert difference in said
