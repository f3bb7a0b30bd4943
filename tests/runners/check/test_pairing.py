"""Ports that hold Keras's weights in another form or order."""

import shutil

import pytest

from tests.support import assert_same_losses, assert_same_weights, factory, result_in
from tests.verdicts import TWO_STEPS, assert_fails
from twinrun.shared.errors import InputError


def forms(data, reference, candidate=None, loss=None):
    return (
        factory("data.load", "applications/loaders", data),
        factory("model.tf", "applications/keras_forms", reference),
        factory("model.torch", "applications/torch_forms", candidate or reference),
        *([factory("loss.torch", "applications/torch_forms", loss)] if loss else []),
        "parity.accept=[initializers]",
    )


RIGHT_PORTS = {
    "a ConvLSTM with its state first and its gates in another order": ("videos", "conv_lstm"),
    "a ConvLSTM of two convolutions": ("videos", "conv_lstm", "two_convolutions"),
    "frames as N, T, C, H, W": ("videos", "frames"),
    "cells for layers, and layers for cells": ("series", "cells"),
    "Dense layers in a custom cell": ("series", "gated_cell"),
    "a reshape to C, H, W and a pixel shuffle": ("images_from_vectors", "decoder"),
    "grouped queries, and a gate that runs second": ("wide_series", "llama_block"),
    "unfold for extract_patches": ("pictures", "extracted_patches"),
    "bare parameters for layers": ("vectors", "normalized_mlp"),
    "a LayerNorm that moves its channels": ("pictures", "normalized_channels"),
    "a convolution and a transposed matrix for loose weights": ("pictures", "cosine_head"),
    "a Conv2d across the embedding": ("sentences", "text_cnn"),
    "a last residual that feeds nothing": ("vectors", "skips"),
    "a tuple for a concatenation": ("totals", "mean_and_scale", None, "likelihood"),
    "scores for each pair of samples": ("no_target", "contrastive", None, "matching"),
    "u < keep for dropout": ("vectors", "drops_samples", "keeps_below"),
    "Bernoulli for u < keep": ("vectors", "keeps_below", "keeps_by_bernoulli"),
    "u < keep on both sides": ("vectors", "keeps_below"),
    "u >= rate for a rate above a half": ("vectors", "dropping_most"),
    "a parameter for an EinsumDense": ("series", "einsum"),
    "three outputs for two": ("no_target", "two_outputs", "three_outputs", "all_squared"),
    "alpha dropout": ("vectors", "alpha_dropout"),
    "statistics computed in float32": ("heights", "adapted"),
    "a bilinear resize after a ReLU": ("pictures", "resized"),
    "logits under a softmax gate": ("vectors", "experts"),
    "a clip after a ReLU": ("vectors", "clipped"),
    "dropout with the heads first": ("series", "graph_attention"),
    "that, with as many heads as nodes": ("series", "a_head_for_each_node"),
    "dropout after a transpose on both sides": ("series", "mixed_tokens"),
    "a resize of many values": ("pictures", "enlarged"),
}

FAULTS = {
    "another activation in a cell": ("videos", "conv_lstm", "conv_lstm_with_softsign"),
    "another gate": ("wide_series", "llama_block", "gated_by_gelu"),
    "another loss of a tuple": ("totals", "mean_and_scale", None, "twice_the_scale"),
    "another temperature": ("no_target", "contrastive", "colder", "matching"),
    "keeping what is to be dropped": ("vectors", "drops_samples", "keeps_above"),
    "plain dropout for alpha dropout": ("vectors", "alpha_dropout", "plain_dropout"),
    "an unbiased deviation": ("heights", "adapted", "adapted_unbiased"),
    "no residual at all": ("vectors", "skips", "unused_residuals"),
}


@pytest.mark.parametrize("kind", RIGHT_PORTS)
def test_a_right_port(check, kind):
    result = check(*forms(*RIGHT_PORTS[kind]), TWO_STEPS)
    assert result["verdict"] == "pass", result["summary"]
    assert result["precision"] == "float64"


@pytest.mark.parametrize("kind", FAULTS)
def test_no_pairing_hides_a_fault(check, kind):
    result = check(*forms(*FAULTS[kind]), TWO_STEPS)
    assert result["verdict"] == "fail", result["summary"]
    assert result["divergence"]["stage"] in ("forward", "loss")


def test_a_clip_that_no_value_reaches_yet(check):
    result = check(*forms("vectors", "clipped", "clipped_higher"), TWO_STEPS)
    assert_fails(result, "activation", "a cap at 50 in tf and a cap at 60 in torch")


def test_a_slope_inside_a_custom_layer(check):
    result = check(*forms("series", "graph_attention", "with_the_default_slope"), TWO_STEPS)
    assert_fails(result, "activation", "leaky_relu(0.2) in tf and leaky_relu(0.01) in torch")


def test_a_resize_in_float32_does_not_widen_the_tolerances(check):
    result = check(*forms("pictures", "enlarged", "enlarged_and_scaled"), TWO_STEPS)
    assert_fails(result, "scale", "scaled by 1.0001")


def test_an_unbiased_variance_is_accepted_for_each_call_of_a_tower(check):
    keys = forms("vectors", "normalized_towers", "stock_towers")
    result = check(*keys, "parity.accept=[initializers,batchnorm_variance]", TWO_STEPS)
    assert result["verdict"] == "pass", result["summary"]
    assert "batchnorm_variance" in [each["name"] for each in result["accepted"]]


def test_a_tower_with_batch_norm_is_not_run_once_on_both_inputs(check):
    result = check(*forms("vectors", "normalized_towers", "one_tower_call"), TWO_STEPS)
    assert_fails(result, "batchnorm_calls", "2 in tf and 1 in torch")


def test_the_configs_loss_takes_gated_logits_for_logits(check):
    result = check(*forms("vectors", "experts"), "model.recipe=config", TWO_STEPS)
    assert result["verdict"] == "pass", result["summary"]


def test_an_output_that_stops_a_step_earlier(check):
    result = check(*forms("totals", "summed", "left_to_sum", "error_of_sum"), TWO_STEPS)
    assert_fails(result, "output_shape", "(1,) in tf and (4,) in torch")


def test_a_model_that_cannot_be_built_in_float64_is_checked_in_float32(check):
    result = check(*forms("pictures", "response_normalized"), TWO_STEPS)
    assert (result["verdict"], result["precision"]) == ("pass", "float32")
    assert result["warnings"][0].endswith("model.tf fails in float64.")


def test_a_layer_that_is_used_and_has_no_partner_is_refused(check):
    with pytest.raises(InputError, match="no partner"):
        check(*forms("vectors", "alpha_dropout", "skips"))


def test_loaded_weights_must_be_in_the_order_that_the_port_reads(check):
    def loaded(port):
        keys = forms("images_from_vectors", "known_decoder", port)
        return check(*keys, "model.init=own", TWO_STEPS)

    reordered = loaded("loaded_and_reordered")
    assert reordered["verdict"] == "pass"
    assert "otherwise than Keras: the features of 0." in " ".join(reordered["notes"])
    assert_fails(loaded("loaded_as_it_is"), "weights_order")


def test_the_pairing_holds_on_two_workers_through_resume_and_hand_over(trained, forked, tmp_path):
    keys = *forms("videos", "conv_lstm"), "precision=float64", "train.epochs=2", "layout.threads=1"
    keys = *keys, "train.batch_size=8", "train.checkpoint_every=3"
    keras, port = trained("tf", *keys), trained("torch", *keys)
    assert_same_losses(port, keras)

    for name, begun in {"resumed": port, "handed over": keras}.items():
        folder = shutil.copytree(begun, tmp_path / name)
        (folder / "checkpoints" / "step-000000008.safetensors").unlink()
        (folder / "result.json").unlink()
        out = tmp_path / f"{name}, ended"
        assert forked.command("run", f"resume={folder}", "framework=torch", f"out={out}") == 0
        assert result_in(out)["resumed_from_step"] == 6
        assert_same_losses(out, port)
    assert_same_weights(tmp_path / "resumed, ended", port)


@pytest.mark.parametrize(
    ("keys", "status"),
    [
        (("images_from_vectors", "decoder"), 0),
        (("heights", "adapted"), 0),
        (("vectors", "softmax_along_columns", "softmax_along_rows"), 1),
    ],
)
def test_convert_reorders_weights_and_never_an_output(warm, tmp_path, keys, status):
    assert warm.command("convert", *forms(*keys)[:3], f"out={tmp_path}/converted") == status


def test_outputs_without_a_partner_are_compared_in_evaluation(check):
    keys = forms("no_target", "two_outputs", "scaled_in_evaluation", "all_squared")
    assert check(*keys, TWO_STEPS)["divergence"]["stage"] == "evaluation"


def test_a_run_that_never_read_keras_warns_when_it_goes_there(warm, tmp_path, capsys):
    keys = *forms("images_from_vectors", "decoder"), "model.recipe=config", TWO_STEPS
    warm.command("run", *keys, "framework=torch", f"out={tmp_path}/run")
    for command in (
        ("export", tmp_path / "run"),
        ("run", f"resume={tmp_path}/run", "framework=tf"),
    ):
        capsys.readouterr()
        warm.command(*command, f"out={tmp_path}/by-{command[0]}")
        assert "the features of 0" in " ".join("".join(capsys.readouterr()).split())
