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
    "alpha dropout": ("vectors", "alpha_dropout"),
    "statistics computed in float32": ("heights", "adapted"),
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


def test_a_layer_that_is_used_and_has_no_partner_is_refused(check):
    with pytest.raises(InputError, match="no partner"):
        check(*forms("vectors", "alpha_dropout", "skips"))


def test_loaded_weights_must_be_in_the_order_that_the_port_reads(check):
    def loaded(port):
        keys = forms("images_from_vectors", "known_decoder", port)
        return check(*keys, "model.init=own", TWO_STEPS)

    assert loaded("loaded_and_reordered")["verdict"] == "pass"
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


def test_convert_reorders_the_weights(warm, tmp_path):
    keys = forms("images_from_vectors", "decoder")[:3]
    assert warm.command("convert", *keys, f"out={tmp_path}/converted") == 0
