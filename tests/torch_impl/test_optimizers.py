"""torch_impl.optimizers against plain Keras `fit`, in float64, with dense and sparse gradients."""

import copy
import json
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch import nn

from tests.support import PORTS
from torch_impl import optimizers

TOLERANCE = 1e-12
"""Of the largest change that training made to the tensor."""

FORMULAS = {
    "sgd": ("SGD", {}),
    "momentum": ("SGD", {"momentum": 0.9}),
    "nesterov": ("SGD", {"momentum": 0.9, "nesterov": True}),
    "adam": ("Adam", {}),
    # A short memory, so that the velocity falls below its maximum.
    "amsgrad": ("Adam", {"amsgrad": True, "beta_2": 0.6}),
    "adamw": ("AdamW", {}),
    "adamw-amsgrad": ("AdamW", {"amsgrad": True, "beta_2": 0.6}),
    "adamax": ("Adamax", {"beta_2": 0.6}),
    "nadam": ("Nadam", {}),
    "adagrad": ("Adagrad", {}),
    "adadelta": ("Adadelta", {"epsilon": 1e-3}),
    "rmsprop": ("RMSprop", {}),
    "rmsprop-momentum": ("RMSprop", {"momentum": 0.8}),
    "centered": ("RMSprop", {"centered": True}),
    "centered-momentum": ("RMSprop", {"centered": True, "momentum": 0.8}),
}
COMMON = {
    "weight_decay": {"weight_decay": 0.1},
    "clipnorm": {"clipnorm": 0.2},
    "global_clipnorm": {"global_clipnorm": 0.3},
    "clipvalue": {"clipvalue": 0.03},
}
AVERAGED = {"use_ema": True, "ema_momentum": 0.7}
OVERWRITTEN = AVERAGED | {"ema_overwrite_frequency": 2}
ACCUMULATED = {"gradient_accumulation_steps": 2}
L2 = 2**-5
"""Exact in float32, through which Keras passes it."""


def case(formula, options=None, **model):
    kind, settings = FORMULAS[formula]
    return {
        "kind": kind,
        "options": {"learning_rate": 0.05, **settings, **(options or {})},
        **model,
    }


CASES = {
    **{formula: case(formula) for formula in FORMULAS},
    **{
        f"{formula}-{name}": case(formula, options)
        for formula in ("nesterov", "adam", "adadelta", "centered-momentum")
        for name, options in COMMON.items()
    },
    "adam-clipnorm-unreached": case("adam", {"clipnorm": 1e3}),
    "adam-global_clipnorm-unreached": case("adam", {"global_clipnorm": 1e3}),
    "adam-l2": case("adam", l2=L2),
    "rmsprop-l2-clipvalue": case("rmsprop", COMMON["clipvalue"], l2=L2),
    "sgd-l2-global_clipnorm": case("sgd", COMMON["global_clipnorm"], l2=L2),
    "adam-twice": case("adam", use="twice"),
    "adam-tied": case("adam", use="tied"),
    "adam-averaged": case("adam", AVERAGED),
    "momentum-overwritten": case("momentum", AVERAGED | {"ema_overwrite_frequency": 3}),
    "adamw-accumulated": case("adamw", ACCUMULATED | COMMON["clipnorm"], l2=L2),
    "nadam-everything": case("nadam", ACCUMULATED | OVERWRITTEN | COMMON["global_clipnorm"]),
}
DENSE = {
    f"{name}-dense": CASES[name] | {"use": "dense"}
    for name in (
        *("adam-clipnorm", "amsgrad", "adadelta-clipvalue", "centered-momentum"),
        *("adamax", "adagrad", "nadam-everything"),
    )
}
"""Keras multiplies one-hot rows by the tables here, so its gradients are dense too.
In every case the head's gradient is dense."""

_draw = np.random.default_rng(0)
GIVEN = {
    # Tokens repeat within a batch, some miss a batch, and the last two never come.
    "x": _draw.integers(0, 10, (16, 4)),
    "y": _draw.normal(size=(16, 1)),
    "batch_size": 4,
    "table": _draw.normal(0, 0.5, (12, 3)),
    "other": _draw.normal(0, 0.5, (12, 3)),
    "head": _draw.normal(0, 0.5, (12, 1)),
}


class Twin(nn.Module):
    def __init__(self, sparse, use="once"):
        super().__init__()
        self.use = use
        self.table, self.other = (
            nn.Embedding.from_pretrained(torch.tensor(GIVEN[name]), freeze=False, sparse=sparse)
            for name in ("table", "other")
        )
        self.head = nn.Parameter(torch.tensor(GIVEN["head"]))

    def forward(self, tokens):
        if self.use == "twice":
            first, second = self.table(torch.stack([tokens, tokens // 2]))
            vectors = (first + self.other(tokens)) * second
        else:
            vectors = self.table(tokens) + self.other(tokens)
        if self.use == "two lookups":
            vectors = vectors * self.table(tokens // 2)
        if self.use == "tied":
            vectors = vectors @ self.table.weight.T @ self.table.weight
        return vectors.flatten(1).tanh() @ self.head


def build(kind, options, use="once", l2=0.0, *, sparse):
    model, settings = Twin(sparse, use), dict(options)
    groups = [
        {"params": [model.table.weight], "l2": l2},
        {"params": [model.other.weight, model.head]},
    ]
    return model, getattr(optimizers, kind)(groups, settings.pop("learning_rate"), **settings)


def train(model, optimizer, steps=slice(None), set_to_none=True):
    inputs, targets = (torch.tensor(GIVEN[name]).split(GIVEN["batch_size"]) for name in "xy")
    for x, y in zip(inputs[steps], targets[steps], strict=True):
        optimizer.zero_grad(set_to_none=set_to_none)
        nn.functional.mse_loss(model(x), y).backward()
        optimizer.step()
    if steps.stop is None:
        optimizer.finalize_variable_values()
    return {name.split(".")[0]: each.detach().numpy() for name, each in model.named_parameters()}


@pytest.fixture(scope="module")
def error(tmp_path_factory):
    """How far some weights are from those of a case in Keras, relative to Keras's change."""
    folder = tmp_path_factory.mktemp("fit")
    (folder / "cases.json").write_text(json.dumps(CASES | DENSE))
    np.savez(folder / "given.npz", **GIVEN)
    command = [sys.executable, "-P", PORTS / "exact_fit.py", folder]
    ended = subprocess.run(command, capture_output=True, text=True)
    assert ended.returncode == 0, ended.stderr

    def measure(name, weights):
        with np.load(folder / f"{name}.npz") as fitted:
            return np.max(
                [
                    np.abs(weights[key] - value).max() / np.abs(value - GIVEN[key]).max()
                    for key, value in fitted.items()
                ]
            )

    return measure


@pytest.mark.parametrize("set_to_none", [True, False], ids=["none", "zeroed"])
@pytest.mark.parametrize("name", CASES)
def test_sparse_tables_train_as_in_fit(error, name, set_to_none):
    weights = train(*build(**CASES[name], sparse=True), set_to_none=set_to_none)
    assert error(name, weights) < TOLERANCE


@pytest.mark.parametrize("name", DENSE)
def test_dense_gradients_train_as_in_fit(error, name):
    assert error(name, train(*build(**DENSE[name], sparse=False))) < TOLERANCE


@pytest.mark.parametrize("name", ["sgd", "momentum", "nesterov", "nesterov-weight_decay"])
def test_a_dense_table_will_do_where_nothing_is_squared_or_clipped(error, name):
    assert error(name, train(*build(**CASES[name], sparse=False))) < TOLERANCE


@pytest.mark.parametrize("name", ["adam", "adadelta", "rmsprop", "nesterov-global_clipnorm"])
def test_a_dense_table_differs_from_an_embedding_in_fit(error, name):
    assert error(name, train(*build(**CASES[name], sparse=False))) > 0.01


def test_autograd_merges_occurrences_of_two_lookups(error):
    """The reason for the advice to join a table's tokens, as the case `twice` does."""
    weights = train(*build(**case("adam", use="two lookups"), sparse=True))
    assert error("adam-twice", weights) > 1e-6


@pytest.mark.parametrize("name", ["amsgrad", "adadelta", "centered-momentum", "adam-clipnorm"])
def test_a_batch_of_padding_alone_is_a_gradient_of_zeros(name):
    weights = []
    for sparse in (True, False):
        model, optimizer = build(**CASES[name], sparse=sparse)
        model.table.padding_idx = model.other.padding_idx = 0
        for tokens in ([1, 2, 3, 0], [0, 0, 0, 0]):
            optimizer.zero_grad()
            model(torch.tensor([tokens])).sum().backward()
            optimizer.step()
        weights.append(model.state_dict())
    torch.testing.assert_close(*weights, rtol=TOLERANCE, atol=0)


@pytest.mark.parametrize("sparse", [False, True])
def test_tensors_updated_in_chunks_train_as_in_fit(error, monkeypatch, sparse):
    monkeypatch.setattr(optimizers.formulas, "_CHUNK_VALUES", 1)
    name = "centered-momentum" if sparse else "centered-momentum-dense"
    assert error(name, train(*build(**CASES["centered-momentum"], sparse=sparse))) < TOLERANCE


@pytest.mark.parametrize(
    ("name", "slots"),
    [
        ("amsgrad", {"step", "momentum", "velocity", "max_velocity"}),
        ("centered", {"velocity", "average_gradient"}),
        ("adamax", {"step", "momentum", "norm"}),
        ("nadam-everything", {"step", "momentum", "velocity", "average", "gradient_accumulator"}),
    ],
)
def test_the_slots_have_their_neutral_names(name, slots):
    model, optimizer = build(**CASES[name], sparse=True)
    train(model, optimizer)
    assert [set(optimizer.state[each]) for each in model.parameters()] == [slots] * 3


@pytest.mark.parametrize(
    ("name", "setting"), [("adam", "amsgrad"), ("adamw", "amsgrad"), ("rmsprop", "centered")]
)
def test_a_state_dict_from_before_a_setting_resumes(error, name, setting):
    model, optimizer = build(**CASES[name], sparse=True)
    train(model, optimizer, slice(2))
    saved = copy.deepcopy(optimizer.state_dict())
    for group in saved["param_groups"]:
        for key in (setting, "iterations", *OVERWRITTEN, *ACCUMULATED):
            del group[key]
    resumed, optimizer = build(**CASES[name], sparse=True)
    resumed.load_state_dict(model.state_dict())
    optimizer.load_state_dict(saved)
    assert error(name, train(resumed, optimizer, slice(2, None))) < TOLERANCE


@pytest.mark.parametrize("stop", [1, 2, 3])
def test_a_state_dict_holds_the_average_and_the_accumulated_gradients(error, stop):
    model, optimizer = build(**CASES["nadam-everything"], sparse=True)
    train(model, optimizer, slice(stop))
    resumed, fresh = build(**CASES["nadam-everything"], sparse=True)
    resumed.load_state_dict(model.state_dict())
    fresh.load_state_dict(optimizer.state_dict())
    assert error("nadam-everything", train(resumed, fresh, slice(stop, None))) < TOLERANCE


def test_a_weight_is_still_averaged_in_a_step_without_its_gradient():
    weight = nn.Parameter(torch.zeros(1))
    optimizer = optimizers.SGD([weight], 1.0, use_ema=True, ema_momentum=0.5)
    for gradient in (torch.ones(1), torch.ones(1), None):
        weight.grad = gradient
        optimizer.step()
    optimizer.finalize_variable_values()
    assert weight.item() == -1.75


@pytest.mark.parametrize(
    "options",
    [{"gradient_accumulation_steps": 1}, {"ema_momentum": 1.5}, {"ema_overwrite_frequency": 0.5}],
)
def test_what_keras_refuses_is_refused(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        build(**case("sgd", AVERAGED | options), sparse=False)
