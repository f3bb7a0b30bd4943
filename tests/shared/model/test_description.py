import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from twinrun.shared.errors import InputError
from twinrun.shared.model.description import Description, Flow, Layer, with_neutral_names
from twinrun.shared.train import rng


def described(layers, chosen=None):
    traced = Description(layers=list(layers), dropouts=[], output=Flow(), output_shape=(10,))
    return with_neutral_names(traced, chosen or {})


def layer(name, kind, sources="", **shapes):
    return Layer(own_name=name, kind=kind, shapes=shapes, input=Flow(tuple(sources.split())))


RESIDUAL = [
    layer("main", "conv", kernel=(3, 3, 4, 4)),
    layer("shortcut", "conv", kernel=(3, 3, 4, 4)),
    layer("main_norm", "batch_norm", "main", gamma=(4,)),
    layer("shortcut_norm", "batch_norm", "shortcut", gamma=(4,)),
    layer("second", "conv", "main_norm", kernel=(3, 3, 4, 4)),
    layer("head", "dense", "second shortcut_norm", kernel=(4, 10), bias=(10,)),
]


@given(st.permutations(RESIDUAL))
def test_names_follow_the_flow_of_data_and_not_the_order_of_the_code(shuffled):
    assert described(shuffled).layers == described(RESIDUAL).layers
    assert not any(each.interchangeable for each in described(shuffled).layers)


def test_twins_are_marked_until_a_map_tells_them_apart():
    twins = [layer(name, "dense", kernel=(2, 2)) for name in "ab"]
    assert [each.interchangeable for each in described(twins).layers] == [True, True]
    mapped = described(twins, {"b": "gate"})
    assert {each.own_name: each.name for each in mapped.layers} == {"a": "dense_1", "b": "gate"}
    assert not any(each.interchangeable for each in mapped.layers)
    with pytest.raises(InputError, match="names c, but the layers with weights are: a, b"):
        described(twins, {"c": "gate"})


def test_initial_weights_are_glorot_uniform_with_zero_biases():
    model = described([layer("a", "conv", kernel=(3, 3, 20, 30), bias=(30,))])
    own = {"conv_1/kernel": np.ones((3, 3, 20, 30)), "conv_1/bias": np.ones(30)}
    weights, limit = rng.initial_weights(0, model, own), np.sqrt(6 / (9 * 50))
    assert np.abs(weights["conv_1/kernel"]).max() == pytest.approx(limit, rel=0.002)
    assert weights["conv_1/kernel"].std() == pytest.approx(limit / np.sqrt(3), rel=0.02)
    assert not weights["conv_1/bias"].any()
    assert (rng.initial_weights(1, model, own)["conv_1/kernel"] != weights["conv_1/kernel"]).all()
