"""A batch's forward pass and loss, as `fit` makes them: by Keras's own step, or by the user's."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Protocol
from unittest import mock

import keras
import tensorflow as tf

from tf_impl import compat
from tf_impl.inspect.hooks import patch
from twinrun.shared.data.arrays import mapped
from twinrun.shared.data.dataset import Examples

Loss = Callable[[Any, Any, Any], tf.Tensor]
"""A function from targets, outputs and sample weights to a scalar."""


class UnsupportedStepError(Exception):
    """A `train_step` does more than apply one set of gradients with the model's optimizer."""


class Tape(Protocol):
    """What `Updater.gradients` needs of a `tf.GradientTape`."""

    def gradient(self, target: tf.Tensor, sources: dict[str, tf.Variable]) -> dict[str, Any]: ...


class Computed(NamedTuple):
    """The results of a pass. `total` is the loss plus the penalty, each weighted by its share."""

    outputs: Any
    """None if a `train_step` does not call the model."""
    loss: tf.Tensor
    penalty: tf.Tensor
    total: tf.Tensor
    tape: Tape


def regularization(model: keras.Model) -> tf.Tensor:
    """The sum of the model's regularizers and `add_loss` terms, after a forward pass."""
    terms = [tf.cast(tf.reduce_sum(term), keras.backend.floatx()) for term in model.losses]
    return tf.add_n(terms) if terms else tf.zeros((), keras.backend.floatx())


def overrides(model: keras.Model, method: str) -> bool:
    return getattr(getattr(model, method), "__func__", None) is not getattr(keras.Model, method)


@dataclass(frozen=True, eq=False, repr=False)  # `tf.function` hashes and logs a method's owner.
class StockPass:
    """Keras's own `train_step`, up to the gradients."""

    model: keras.Model
    loss: Loss | None = None
    channels_first: bool = False
    """Images are stored as N, H, W, C, and the model takes N, C, H, W."""

    def model_inputs(self, inputs: Any) -> Any:
        return tf.transpose(inputs, (0, 3, 1, 2)) if self.channels_first else inputs

    def outputs(self, inputs: Any, *, training: bool) -> Any:
        return mapped(_full_precision, self.model(self.model_inputs(inputs), training=training))

    def loss_of(self, examples: Examples, outputs: Any, *, training: bool) -> tf.Tensor:
        """The loss without the penalty."""
        if not self.loss:
            return tf.zeros((), keras.backend.floatx())
        return self.loss(examples.targets, outputs, examples.weights)

    def run(
        self, examples: Examples, *, training: bool, share: Any = 1, loss_share: Any = 1
    ) -> Computed:
        with tf.GradientTape() as tape:
            outputs = self.outputs(examples.inputs, training=training)
            loss = loss_share * self.loss_of(examples, outputs, training=training)
            penalty = share * regularization(self.model)
            total = loss + penalty
        return Computed(outputs, loss, penalty, total, tape)

    def _as_compiled(self, stack: ExitStack) -> None:
        """Lets the user's code reach `loss` through Keras's `compute_loss`."""
        if self.loss:
            patch(stack, self.model, compat.COMPILED_LOSS, _CompiledLoss(self.loss))


class ComputeLossPass(StockPass):
    """Keras's own `train_step`, with the user's `compute_loss`."""

    def loss_of(self, examples: Examples, outputs: Any, *, training: bool) -> tf.Tensor:
        return self.whole_loss(examples, outputs, training=training) - regularization(self.model)

    def whole_loss(self, examples: Examples, outputs: Any, *, training: bool) -> tf.Tensor:
        """What `compute_loss` returns, which has the penalty in it."""
        inputs = self.model_inputs(examples.inputs)
        with ExitStack() as stack:
            self._as_compiled(stack)
            patch(stack, self.model, "optimizer", _RecordingOptimizer(1))  # It refuses to be read.
            total = compat.compute_loss(self.model)(
                inputs, examples.targets, outputs, examples.weights, training=training
            )
        return tf.cast(tf.reduce_sum(total), keras.backend.floatx())


class TrainStepPass(StockPass):
    """The user's `train_step`, with an optimizer that keeps the gradients and updates nothing."""

    def run(
        self, examples: Examples, *, training: bool, share: Any = 1, loss_share: Any = 1
    ) -> Computed:
        if tf.distribute.has_strategy():
            raise UnsupportedStepError("that needs framework=tf, and not tf_mirrored")
        model = self.model
        optimizer = _RecordingOptimizer(loss_share)
        differentiated: list[tf.Tensor] = []
        outputs: list[Any] = []
        gradient = tf.GradientTape.gradient
        call = model.call

        def recording_gradient(tape: Any, target: Any, *args: Any, **kwargs: Any) -> Any:
            differentiated.append(tf.add_n(list(map(tf.reduce_sum, tf.nest.flatten(target)))))
            return gradient(tape, target, *args, **kwargs)

        def recording_call(*args: Any, **kwargs: Any) -> Any:
            outputs.append(call(*args, **kwargs))
            return outputs[-1]

        with ExitStack() as stack:
            self._as_compiled(stack)
            patch(stack, model, "optimizer", optimizer)
            patch(stack, model, "call", recording_call)
            stack.enter_context(mock.patch.object(tf.GradientTape, "gradient", recording_gradient))
            for layer in () if training else (model, *compat.sublayers(model, recursive=True)):
                patch(stack, layer, "call", partial(_in_inference, layer.call))
            inputs = self.model_inputs(examples.inputs)
            model.train_step(keras.utils.pack_x_y_sample_weight(inputs, *examples[1:]))
        if optimizer.gradients is None or not differentiated:
            raise UnsupportedStepError(
                "it gives self.optimizer no gradients from a GradientTape. A step with "
                "optimizers of its own, such as a GAN's, cannot be checked"
            )
        # The gradients come as one sum, so the penalty cannot have a share of its own.
        total = loss_share * tf.cast(differentiated[-1], keras.backend.floatx())
        penalty = loss_share * regularization(model)
        first = mapped(_full_precision, outputs[0]) if outputs else None
        return Computed(first, total - penalty, penalty, total, optimizer)


@dataclass
class _CompiledLoss:
    """A loss where Keras expects the one that `compile` made."""

    function: Loss
    metrics = variables = ()

    def __call__(
        self, y_true: Any, y_pred: Any, sample_weight: Any = None, regularization_losses: Any = None
    ) -> tf.Tensor:
        loss = self.function(y_true, y_pred, sample_weight)
        return sum((tf.cast(each, loss.dtype) for each in regularization_losses or ()), loss)


class _RecordingOptimizer:
    """`self.optimizer` in a `train_step`. As a `Tape`, it gives back the gradients that it got."""

    def __init__(self, share: Any) -> None:
        self._share = share
        self._graph = tf.compat.v1.get_default_graph()
        self.gradients: dict[int, Any] | None = None

    def apply_gradients(self, grads_and_vars: Iterable[tuple[Any, Any]]) -> None:
        if self.gradients is not None or tf.compat.v1.get_default_graph() is not self._graph:
            raise UnsupportedStepError("it does not update the weights exactly once")
        self.gradients = {compat.handle_of(v): gradient for gradient, v in grads_and_vars}

    def apply(self, grads: Iterable[Any], trainable_variables: Iterable[Any]) -> None:
        self.apply_gradients(zip(grads, trainable_variables, strict=True))

    def minimize(self, loss: tf.Tensor, var_list: list[Any], tape: tf.GradientTape) -> None:
        self.apply(tape.gradient(loss, var_list), var_list)

    def scale_loss(self, loss: tf.Tensor) -> tf.Tensor:
        return loss  # `Updater.apply` scales the gradients.

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in ("_share", "_graph", "gradients"):
            raise UnsupportedStepError(f"it sets self.optimizer.{name}")
        vars(self)[name] = value

    def __getattr__(self, name: str) -> Any:
        raise UnsupportedStepError(
            f"it uses self.optimizer.{name}, which changes as training goes on"
        )

    def gradient(self, target: tf.Tensor, sources: dict[str, tf.Variable]) -> dict[str, Any]:
        given = self.gradients or {}
        found = {name: given.get(compat.handle_of(variable)) for name, variable in sources.items()}
        return {
            name: None
            if each is None
            else tf.math.scalar_mul(tf.cast(self._share, each.dtype), each)
            for name, each in found.items()
        }


def _in_inference(call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return call(*args, **kwargs | ({"training": False} if "training" in kwargs else {}))


def _full_precision(output: Any) -> Any:
    half = tf.is_tensor(output) and output.dtype == tf.bfloat16
    return compat.cast_with_logits(output, keras.backend.floatx()) if half else output
