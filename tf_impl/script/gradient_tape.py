"""Observes a loop that is written with `tf.GradientTape`, and lifts out its loss."""

from collections import deque
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import keras
import numpy as np
import tensorflow as tf

from tf_impl import compat
from tf_impl.passes import Loss, regularization
from twinrun.shared.data.arrays import members
from twinrun.shared.data.dataset import Examples
from twinrun.shared.script.tape import Losses, Operation, Program, Tape, UnsupportedLossError
from twinrun.shared.script.updates import some_values

if TYPE_CHECKING:
    from tf_impl.script.training import Training
    from tf_impl.script.watcher import KerasWatcher

_PICKING = ("GatherV2", "StridedSlice", "Slice")
_UNRECORDED = ("IteratorGetNext", "OptionalGetValue", "ReadVariableOp", "EagerPyFunc", "PyFunc")
"""What these give is data, or a constant."""


@dataclass
class _Call:
    """A call of a model, which is not yet known to be for training or for evaluation."""

    model: keras.Model
    inputs: Any
    training: bool
    has_other_arguments: bool
    tape: Tape
    recording: ExitStack

    @property
    def size(self) -> int:
        return len(members(self.inputs)[0])


class TapeHooks:
    """Pairs each call of a model with the gradients that are taken after it."""

    def __init__(self, watcher: "KerasWatcher") -> None:
        self._watcher = watcher
        self._monitor = watcher.monitor
        self._call: _Call | None = None
        self._outputs: dict[str, Any] = {}
        """By the inputs' shapes, what a dry run gives back."""
        self._gradients: Any = None
        self._earlier: deque[Any] = deque(maxlen=16)
        self._added: list[int] | None = None
        """The positions of the `add_loss` terms among the model's losses."""
        self._target_numbers: list[int] = []
        self._target_shapes: list[tuple[int, ...]] = []
        self._target_dtypes: list[tf.DType] = []
        self._full_size = 0
        self.losses = Losses()

    def is_per_sample(self, tensor: tf.Tensor, size: int) -> bool:
        return bool(tensor.shape[:1] == [size])

    def is_trained(self, tensor: tf.Tensor) -> bool:
        return any(tensor is each for each in self._earlier)

    def values(self, tensor: tf.Tensor) -> tuple[Any, ...]:
        is_number = tensor.dtype.is_numeric or tensor.dtype.is_bool
        return tuple(tensor.shape), tuple(some_values(tensor.numpy()).tolist()) if is_number else ()

    def called(self, model: keras.Model, run: Callable[[], Any], given: dict[str, Any]) -> Any:
        """`given` holds the call's `inputs`, its `training` and any other arguments."""
        monitor = self._monitor
        self.end_call()
        inputs = given.pop("inputs")
        training = self._watcher.training
        shapes = repr([np.shape(each) for each in tf.nest.flatten(inputs)])
        is_trained = training and model is training.model
        with self._watcher.inside():
            if training and is_trained and monitor.log.updates <= len(monitor.log.probes):
                training.probe.check_weights()
            if is_trained and monitor.is_dry:
                outputs = self._outputs[shapes] if shapes in self._outputs else run()
                self._outputs[shapes] = outputs
            else:
                self._watcher.before_first_call(model, inputs)
                outputs = run()
            sources = _sources(outputs) | self._added_losses(model)
        tape = Tape(sources, self)
        recording = ExitStack()
        handles = {compat.handle_of(v): f"variable {at}" for at, v in enumerate(model.weights)}
        record = partial(_record, tape, handles)
        recording.enter_context(compat.observe_eager_operations(record))
        mode = bool(given.pop("training", False))
        others = any(each is not None for each in given.values())
        self._call = _Call(model, inputs, mode, others, tape, recording)
        self._earlier.extend(tf.nest.flatten(outputs))
        return outputs

    def end_call(self, *, interrupted: bool = False) -> None:
        """A call from which no gradients were taken was an evaluation, unless `interrupted`."""
        call, self._call = self._call, None
        training = self._watcher.training
        if call:
            call.recording.close()
        if interrupted or not (call and training and call.model is training.model):
            return
        if call.training and (layers := training.layers_with_modes):
            self._monitor.fault("evaluates_in_train_mode", layers)
        arrays = None
        if self._monitor.wants_evaluation_data:
            with self._watcher.inside():
                batch = Examples(call.inputs, self._evaluated_targets(call))
                arrays = training.arrays(batch, training=False)
        self._monitor.evaluated(arrays)

    def gradient(self, compute: Callable[[], Any], target: Any, sources: Any) -> Any:
        monitor = self._monitor
        variables = tf.nest.flatten(sources)
        if not any(isinstance(each, compat.Variable | tf.Variable) for each in variables):
            return compute()
        call, self._call = self._call, None
        if not call:
            monitor.give_up("it takes gradients other than once for each call of a keras.Model")
        call.recording.close()
        with self._watcher.inside():
            training = self._watcher.begin(call.model, call.inputs)
            if call.has_other_arguments or None in map(training.position, variables):
                monitor.give_up("it trains several models, or gives its model several arguments")
            if len(variables) != len(training.variables):
                monitor.give_up("it takes the gradients of only some of its trainable weights")
            if not call.training and (layers := training.layers_with_modes):
                monitor.fault("trains_in_eval_mode", layers)
            arrays = None
            targets = self._lift_loss(call, target)
            if monitor.wants_training_data:
                arrays = training.arrays(Examples(call.inputs, targets), training=True)
            if not monitor.is_dry:
                scaled = partial(_scaled, monitor.gradient_scale)
                self._gradients = tf.nest.map_structure(scaled, compute())
                training.add_gradients(variables, tf.nest.flatten(self._gradients))
        monitor.trained_on(call.size, arrays)
        return tf.nest.map_structure(lambda each: each, self._gradients)

    def loss(self, training: "Training", factor: float) -> Loss:
        """The script's loss, less the penalty that twinrun's pass adds to it."""
        model = training.model
        factor /= training.steps_per_update

        def loss(targets: Any, outputs: Any, weights: Any) -> tf.Tensor:
            size = tf.nest.flatten(outputs)[0].shape[0]
            found = self.losses.for_batch(size, is_update=len(self.losses.full) == 1)
            if not found:
                raise UnsupportedLossError(f"its loss is not known for {size} samples")
            ((program, _, count),) = found
            sources = _sources(outputs) | self._added_losses(model) | _variables(model, program)
            if not sources.keys() >= set(program.sources.values()):  # Made-up outputs lack logits.
                return tf.constant(np.nan, keras.backend.floatx())
            pairs = zip(self._target_numbers, self._target_dtypes, strict=True)
            given = [tf.cast(members(targets)[number], dtype) for number, dtype in pairs]
            return factor * count * _run(program, sources, given) - regularization(model)

        return loss

    def _lift_loss(self, call: _Call, target: Any) -> list[tf.Tensor] | None:
        """Returns the targets. One that entered the loss twice counts once."""
        self._full_size = max(self._full_size, call.size)
        try:
            program, targets = call.tape.program(
                tf.nest.flatten(target), call.size, self._full_size, self.losses.constants
            )
        except UnsupportedLossError as error:
            self._monitor.give_up(str(error))
        if not self._monitor.batches:
            firsts = [next(at for at, x in enumerate(targets) if _equal(x, y)) for y in targets]
            self._target_numbers = [sorted(set(firsts)).index(at) for at in firsts]
            self._target_dtypes = [each.dtype for each in targets]
        if len(targets) != len(self._target_numbers) or not program.sources:
            self._monitor.give_up("its loss is not one function of the outputs and the targets")
        self.losses.add(program)
        distinct = list(dict(zip(self._target_numbers[::-1], targets[::-1], strict=True)).items())
        ordered = [tensor for _, tensor in sorted(distinct, key=lambda pair: pair[0])]
        self._target_shapes = [tuple(each.shape[1:]) for each in ordered]
        return ordered or None

    def _evaluated_targets(self, call: _Call) -> list[tf.Tensor] | None:
        try:
            _, found = call.tape.program(call.tape.results_of(bool), call.size, self._full_size)
        except UnsupportedLossError:
            return None
        shapes = self._target_shapes
        fitting = [each for each in found if tuple(each.shape[1:]) in shapes]
        return fitting[:1] if fitting and len(shapes) == 1 else None

    def _added_losses(self, model: keras.Model) -> dict[str, tf.Tensor]:
        """A regularizer's term is made anew for each reader of `losses`, and so is recorded."""
        if self._added is None or not self._watcher.training:
            pairs = enumerate(zip(model.losses, model.losses, strict=True))
            self._added = [at for at, (one, again) in pairs if one is again]
        losses = model.losses if self._added else []
        return {f"loss {at}": losses[at] for at in self._added if at < len(losses)}


def _sources(outputs: Any) -> dict[Any, tf.Tensor]:
    sources = {}
    for index, output in enumerate(tf.nest.flatten(outputs)):
        sources[f"output {index}"] = output
        for name in compat.LOSS_ATTRIBUTES:
            if tf.is_tensor(attached := getattr(output, name, None)):
                sources[f"{name} {index}"] = attached
    return sources


def _variables(model: keras.Model, program: Program) -> dict[str, tf.Tensor]:
    names = {f"variable {at}": each for at, each in enumerate(model.weights)}
    return {n: tf.convert_to_tensor(v) for n, v in names.items() if n in program.sources.values()}


def _run(program: Program, sources: dict[Any, tf.Tensor], targets: list[tf.Tensor]) -> tf.Tensor:
    """As a function of its own, since a `GradientTape` does not see the bare operations."""
    used = {name: sources[name] for name in program.sources.values()}
    results = compat.compiled(lambda named, given: program(named.__getitem__, given))(used, targets)
    return tf.add_n([tf.cast(tf.reduce_sum(each), keras.backend.floatx()) for each in results])


def _record(
    tape: Tape,
    handles: dict[int, str],
    op_type: str,
    inputs: Any,
    attrs: tuple[Any, ...],
    outputs: Any,
    op_name: str | None = None,
    graph: Any = None,
) -> None:
    if graph is not None or not outputs:
        return
    if op_type == "ReadVariableOp" and id(inputs[0]) in handles:
        tape.add_source(handles[id(inputs[0])], outputs[0])
    elif op_type not in _UNRECORDED and all(map(tf.is_tensor, inputs)):
        attrs = attrs or ()
        repeat = partial(
            compat.repeat_operation, op_type, dict(zip(attrs[::2], attrs[1::2], strict=True))
        )
        rows = (*inputs[0].shape, 0)[0] if op_type in _PICKING else 0
        tape.record(Operation(op_type, repeat, (repr(attrs),), rows), inputs, outputs)


def _scaled(factor: float, gradient: Any) -> Any:
    return None if gradient is None else tf.math.scalar_mul(factor, gradient)


def _equal(one: tf.Tensor, other: tf.Tensor) -> bool:
    return bool(np.array_equal(one.numpy(), other.numpy()))
