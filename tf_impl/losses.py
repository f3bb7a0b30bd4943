"""Keras losses: the config's, and a user's with the terms that PyTorch can match."""

import inspect
import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import keras
import tensorflow as tf

from tf_impl import compat
from tf_impl.inspect.describe import TracedModel, output_tensors
from tf_impl.passes import Loss
from twinrun.shared.data.arrays import mapped, named
from twinrun.shared.model.description import Description, Output
from twinrun.shared.model.factories import first_use
from twinrun.shared.model.losses import with_targets
from twinrun.shared.model.recipe import LossSpec
from twinrun.shared.train.replica import ReplicaSpec

_FORMULAS = {
    keras.losses.sparse_categorical_crossentropy: "cross_entropy",
    keras.losses.categorical_crossentropy: "cross_entropy",
    keras.losses.binary_crossentropy: "binary_cross_entropy",
    keras.losses.mean_squared_error: "squared_error",
    keras.losses.mean_absolute_error: "absolute_error",
    keras.losses.huber: "huber",
}


def gives_probabilities(output: Output) -> bool:
    return output.flow.ends_in("softmax", "sigmoid")


def specified_loss(terms: list[LossSpec], description: Description, spec: ReplicaSpec) -> Loss:
    """The config's loss. Each term is a mean over all its values, however they are weighted."""
    keys = list(named(spec.data.train.targets))

    def loss(targets: Any, outputs: Any, weights: Any) -> tf.Tensor:
        total = tf.zeros((), spec.config.dtype)
        for term, (output, _) in zip(
            terms, with_targets(description.outputs, spec.data), strict=True
        ):
            key = keys[term.target]
            prediction = output_tensors(outputs, description)[term.output]
            values = _formula(term, output, named(targets)[key], prediction)
            if weights is not None:
                given = weights if tf.is_tensor(weights) else named(weights)[key]
                columns = math.prod(given.shape[1:])
                values = tf.reshape(values, [tf.shape(given)[0], columns, -1])
                values *= tf.reshape(given, [-1, columns, 1])
            total += tf.reduce_mean(values)
        return total

    return loss


def _formula(term: LossSpec, output: Output, targets: tf.Tensor, outputs: tf.Tensor) -> tf.Tensor:
    options = {
        "from_logits": not gives_probabilities(output),
        "label_smoothing": term.label_smoothing,
    }
    if term.name == "cross_entropy" and targets.dtype.is_integer:
        labels = tf.reshape(targets, tf.shape(outputs)[:-1])
        targets = tf.one_hot(labels, outputs.shape[-1], dtype=outputs.dtype)
    targets = tf.reshape(tf.cast(targets, outputs.dtype), tf.shape(outputs))
    if term.name == "cross_entropy":
        return keras.losses.categorical_crossentropy(targets, outputs, **options)
    if term.name == "binary_cross_entropy":
        axis: Any = -1 if outputs.shape.rank > 1 else []
        return keras.losses.binary_crossentropy(targets, outputs, axis=axis, **options)
    return (tf.square if term.name == "squared_error" else tf.abs)(outputs - targets)


class UserLoss:
    """A loss as `compile` takes it: one for all outputs or one for each, with `loss_weights`."""

    def __init__(
        self, spec: ReplicaSpec, traced: TracedModel, loss: Any, weights: Any = None
    ) -> None:
        self._spec = spec
        self._description = description = traced.description
        self.one_hot_classes: int | None = None
        self._compiled = compat.CompileLoss(loss, weights, output_names=traced.output_names)
        # One more sample than outputs, so that labels cannot broadcast against them by chance.
        rows = [0] * (sum(description.output_shape) + 1)
        probe = spec.probe()
        targets, sample_weights = (mapped(lambda a: tf.constant(a[rows]), p) for p in probe[1:])
        outputs = traced.constant_outputs(len(rows), spec.config.dtype)
        self._whole = len(description.outputs) > 1 and _takes_all(loss, targets, outputs)
        self._function = loss
        with first_use(
            "The Keras loss", spec.config.precision, "It is called as loss(y_true, y_pred)."
        ):
            try:
                self(targets, outputs, sample_weights)
            except (ValueError, tf.errors.InvalidArgumentError):
                if spec.data.kind == "loaded" or not spec.data.classes:
                    raise
                # A file's one-hot labels were read as class numbers.
                self.one_hot_classes = description.output_shape[-1]
                self(targets, outputs, sample_weights)
        # It keeps a mean of each term, in variables that the workers would have to share.
        self._compiled.metrics[:] = [None] * len(self._compiled.metrics)

    def __call__(self, targets: Any, outputs: Any, weights: Any) -> tf.Tensor:
        if self.one_hot_classes:
            targets = tf.one_hot(targets, self.one_hot_classes)
        return self.as_compiled(targets, outputs, weights)

    def as_compiled(self, targets: Any, outputs: Any, weights: Any) -> tf.Tensor:
        """The loss of targets that are in the form that it takes."""
        if self._whole:
            value = tf.reduce_mean(
                self._function(targets, outputs, *[weights] * (weights is not None))
            )
        else:
            value = tf.reduce_sum(self._compiled(targets, outputs, weights))
        return tf.cast(value, self._spec.config.dtype)

    @contextmanager
    def recording(self) -> Iterator[list[tuple[float, tf.Tensor]]]:
        """Gives a list that ends up with each term's loss weight and unweighted value."""
        terms: list[tuple[float, tf.Tensor]] = []
        with compat.recording_terms(self._compiled) as values:
            yield terms
        weights = (weight for _, _, weight in compat.loss_terms(self._compiled))
        terms += zip(weights, map(tf.reduce_sum, values), strict=False)

    def specs(self, traced: TracedModel) -> list[LossSpec] | None:
        """The terms as PyTorch can compute them exactly, or None."""
        outputs = self._description.outputs
        pairs = with_targets(outputs, self._spec.data)
        terms = compat.loss_terms(self._compiled)
        if traced.masked or not len(terms) == len(pairs) == len(outputs):
            return None
        by_key = dict(zip(named(traced.output_structure), outputs, strict=False))
        found = []
        for path, function, weight in terms:
            output = by_key.get(str(path[0]) if path else "")
            if not output or (formula := _formula_of(function, output)) is None:
                return None
            target = next(index for each, index in pairs if each is output)
            found.append(LossSpec(**formula, output=output.name, target=target, weight=weight))
        return found


def _takes_all(loss: Any, targets: Any, outputs: Any) -> bool:
    """Whether a plain function takes all targets and outputs at once, as a PyTorch loss does."""
    if not inspect.isfunction(loss) or compat.is_builtin(loss):
        return False
    try:
        # As dicts by position, since TensorFlow would stack a list into one tensor.
        loss(*(dict(enumerate(e)) if isinstance(e, list) else e for e in (targets, outputs)))
    except Exception:
        return False
    return True


def _formula_of(function: keras.losses.Loss, output: Output) -> dict[str, Any] | None:
    builtin = compat.is_builtin(type(function)) and isinstance(function, compat.LossFunctionWrapper)
    if not (builtin and compat.loss_can_match(function)):
        return None
    inner, options = compat.wrapped_function(function)
    if not (name := next((name for known, name in _FORMULAS.items() if inner is known), None)):
        return None
    if "entropy" in name and options.pop("from_logits", False) == gives_probabilities(output):
        return None
    return {"name": name, **options} if options.pop("axis", -1) == -1 else None
