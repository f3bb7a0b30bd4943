"""What neither a check nor plain training shows of `keras_compat`: its random parts."""

import pytest
import torch

from torch_impl.keras_compat import losses, recurrent, weights


@pytest.mark.parametrize("kind", ["input_dropout", "recurrent_dropout"])
def test_a_recurrent_layer_keeps_one_scaled_mask_for_a_sequence(kind):
    torch.manual_seed(0)
    layer = recurrent.SimpleRNN(1, 1, bias=False, activation=recurrent.linear, **{kind: 0.75})
    on_inputs = kind == "input_dropout"
    torch.nn.init.constant_(layer.weight_ih_l0, on_inputs)
    torch.nn.init.constant_(layer.weight_hh_l0, not on_inputs)
    inputs = torch.ones(4000, 3, 1), torch.ones(1, 4000, 1)
    kept, dropped = [4, 4, 4] if on_inputs else [4, 16, 64], [0, 0, 0]
    rows = layer(*inputs)[0].squeeze(-1).tolist()
    assert rows.count(kept) + rows.count(dropped) == 4000
    assert rows.count(kept) == pytest.approx(1000, abs=100)
    assert layer.eval()(*inputs)[0].eq(1).all()


@pytest.mark.parametrize("distribution", ["truncated_normal", "normal", "uniform"])
def test_variance_scaling_has_the_variance_that_it_is_asked_for(distribution):
    torch.manual_seed(0)
    kernel = torch.empty(400, 20, 3, 3)
    weights.variance_scaling_(kernel, 2.0, "fan_out", distribution)
    assert float(kernel.var()) == pytest.approx(2 / (400 * 9), rel=0.02)


def test_a_batch_of_ignored_labels_has_no_loss():
    logits = torch.randn(4, 3)
    values = losses.sparse_categorical_crossentropy(logits, torch.full((4,), 255), True, 255)
    assert losses.reduce_loss(values, logits) == 0
