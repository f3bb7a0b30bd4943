"""Takes a Keras model through its first call, and chooses the pass with which it trains."""

from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import replace

import keras
import tensorflow as tf

from tf_impl import compat
from tf_impl.inspect import catalog
from tf_impl.inspect.describe import TracedModel, trace
from tf_impl.passes import (
    ComputeLossPass,
    StockPass,
    TrainStepPass,
    UnsupportedStepError,
    overrides,
)
from tf_impl.recipe import RecipeBuilder
from tf_impl.updater import assign
from twinrun.shared.data.arrays import mapped
from twinrun.shared.data.dataset import Examples
from twinrun.shared.errors import Float64UnavailableError, InputError
from twinrun.shared.model.factories import first_use, inputs_hint, users_traceback
from twinrun.shared.model.fingerprint import fingerprint_of, fingerprint_weights
from twinrun.shared.model.recipe import OVERRIDE_ADVICE, Part
from twinrun.shared.train.replica import ReplicaSpec

_PASSES = {"train_step": TrainStepPass, "compute_loss": ComputeLossPass}


def first_call(spec: ReplicaSpec, model: keras.Model) -> StockPass:
    """Builds any layers that wait for their first input."""
    layers = [layer for _, layer in catalog.named_layers(model)]
    formats = [layer.data_format for layer in layers if hasattr(layer, "kernel_size")]
    channels_first = spec.data.kind == "image" and formats[:1] == ["channels_first"]
    passes = StockPass(model, channels_first=channels_first)
    if all(layer.built for layer in layers):
        return passes
    examples = Examples(*(mapped(tf.constant, part) for part in spec.probe()))
    with _first_use(spec):
        if overrides(model, "call"):
            passes.outputs(examples.inputs, training=False)
        elif overrides(model, "train_step"):
            with suppress(UnsupportedStepError):  # `choose_pass` reports it.
                TrainStepPass(**vars(passes)).run(examples, training=False)
    return passes


def choose_pass(
    spec: ReplicaSpec, stock: StockPass, builder: RecipeBuilder, lines: dict[int, str]
) -> tuple[StockPass, TracedModel]:
    """The user's `train_step` or `compute_loss` if it can be run, and otherwise Keras's own."""

    def traced_with(passes: StockPass) -> TracedModel:
        return trace(passes, spec.probe(), spec.config.model.pairs, spec.naming, lines)

    model = stock.model
    recipe = builder.recipe
    methods = [name for name in _PASSES if overrides(model, name)]
    runs_override = bool(methods) and spec.config.model.recipe == "own"
    traced = None
    if overrides(model, "call") or not runs_override:
        with _first_use(spec):
            traced = traced_with(stock)
        # An override need not use the compiled loss at all. If it does, it fails below.
        with suppress(InputError) if runs_override else nullcontext():
            stock = replace(stock, loss=builder.loss(traced, overridden=runs_override))
    advice = "model.recipe=own runs it."
    if runs_override:
        if not compat.is_compiled(model):
            compat.compile_empty(model)  # A step may read `self.metrics`.
        passes = _PASSES[methods[0]](**vars(stock))
        try:
            with _first_use(spec, f"The Keras model's {methods[0]}"):
                try:
                    traced = traced_with(passes)
                except UnsupportedStepError as error:
                    raise InputError(f"twinrun cannot run {methods[0]}, since {error}.") from None
        except InputError as error:
            if isinstance(error, Float64UnavailableError) or not (traced and stock.loss):
                raise
            cause = users_traceback(error.__cause__ or error).splitlines()[-1].partition(": ")[2]
            advice = f"{cause[:300]} {OVERRIDE_ADVICE}"
        else:
            recipe.chose("loss", "model", methods[0])
            recipe.loss_specs = None
            return passes, traced
    for name in methods:
        parts: list[Part] = ["loss"] if name == "compute_loss" else ["loss", "optimizer"]
        recipe.skip(spec.config, f"the Keras model's {name}", parts, advice)
    assert traced
    return stock, traced


def with_fingerprint(model: keras.Model, traced: TracedModel) -> TracedModel:
    """Adds the fingerprint to the description. The model's variables end as they were."""
    before = [(variable, variable.numpy()) for variable in model.weights]
    weights = fingerprint_weights(traced.description)
    assign((variable, weights[name]) for name, (variable, _) in traced.weights.items())
    try:
        outputs = {name: each.numpy() for name, each in traced.sample_pass().items()}
    except tf.errors.OpError:  # These weights may not suit it. A fault of its own shows in a step.
        outputs = {}
    for variable, value in before:
        variable.assign(value)
    description = replace(traced.description, fingerprint=fingerprint_of(outputs))
    return replace(traced, description=description)


def _first_use(
    spec: ReplicaSpec, what: str = "The Keras model's first call"
) -> AbstractContextManager[None]:
    return first_use(
        what, spec.config.precision, inputs_hint(spec.probe().inputs, spec.config.data)
    )
