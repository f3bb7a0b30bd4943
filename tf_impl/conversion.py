"""The Keras side of `twinrun convert`: records the model's weights, and what it predicts."""

from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_impl import compat
from tf_impl.build import build_model, load_weights, refresh_normalization
from tf_impl.inspect import catalog
from tf_impl.inspect.construction import BuildMonitor
from tf_impl.inspect.describe import trace
from tf_impl.inspect.hooks import patch
from tf_impl.inspect.observer import KerasObserver
from tf_impl.passes import StockPass
from tf_impl.tracing import first_call, with_fingerprint
from twinrun.shared.conversion.passes import (
    RECORD,
    Batches,
    KerasPasses,
    KerasRecord,
    Trial,
    in_precision,
    inference_info,
)
from twinrun.shared.data.arrays import mapped
from twinrun.shared.distributed.group import SingleWorker
from twinrun.shared.errors import Float64UnavailableError, InputError
from twinrun.shared.model.description import STATISTICS, Tensors
from twinrun.shared.model.factories import first_use, inputs_hint
from twinrun.shared.parity.tolerances import Rounding, perturbed
from twinrun.shared.parity.trace import ForwardPass
from twinrun.shared.parity.tracing import probing
from twinrun.shared.parity.tracing.tracer import TraceFiles
from twinrun.shared.records import save_record
from twinrun.shared.train.replica import ReplicaSpec


class _InferencePass(StockPass):
    """Calls the model as `predict` does, whichever mode is asked for."""

    def outputs(self, inputs: Any, *, training: bool) -> Any:
        return super().outputs(inputs, training=False)


def convert(spec: ReplicaSpec, folder: Path) -> None:
    """Saves a `KerasRecord` in `folder`."""
    files = TraceFiles(folder, SingleWorker(), is_writer=True)
    native = _Model(in_precision(spec, "float32"), files)
    passes = {native.precision: native.passes(probed=False)}
    state = files.shared("state", native.state())
    why_no_float64 = ""
    try:
        # A factory draws other weights in another precision, so these are copied.
        wide = _Model(in_precision(spec, "float64"), files, native.model.get_weights())
        passes[wide.precision] = wide.passes(probed=True)
    except Float64UnavailableError as error:
        why_no_float64 = str(error)
        again = _Model(in_precision(spec, "float32"), files, native.model.get_weights())
        passes[again.precision] = again.passes(probed=True)
    record = KerasRecord(passes=passes, state=state, why_no_float64=why_no_float64)
    save_record(folder / RECORD, record)


class _Model:
    """The Keras model in one precision. Keras's global precision is that of the latest."""

    def __init__(
        self, spec: ReplicaSpec, files: TraceFiles, weights: list[np.ndarray] | None = None
    ) -> None:
        self.precision = spec.config.precision
        self._files = files
        self._hint = inputs_hint(spec.probe().inputs, spec.config.data)
        monitor = BuildMonitor(spec.config)
        with monitor.active():
            self.model = model = build_model(spec)
            self._stock = first_call(spec, model)
            load_weights(spec, model)
        compat.prepare(model)
        model.trainable = True  # A frozen weight of a custom layer would have no neutral name.
        if weights is not None:
            model.set_weights(weights)
            refresh_normalization(model)
        passes = _InferencePass(**vars(self._stock))
        with first_use("The Keras model's first call", self.precision, self._hint):
            traced = trace(
                passes, spec.probe(), spec.config.model.pairs, spec.naming, monitor.lines
            )
        if not traced.description.outputs:
            raise InputError("The Keras model gives no tensor with a row for each sample.")
        self._traced = traced = with_fingerprint(model, traced)
        self._info = inference_info(
            traced.description, traced.operations, sorted(monitor.low_precision)
        )
        self._observer = KerasObserver(passes, keras.optimizers.SGD(), traced)
        self._batches = Batches.of(spec, traced.description)

    def passes(self, *, probed: bool) -> KerasPasses:
        weights = self._observer.weights()
        with first_use("The Keras model's prediction", self.precision, self._hint):
            found = KerasPasses(info=self._info, own=self._trial("own", weights))
            if not probed:
                return found
            if _has_untrained_statistics(weights):
                found = replace(found, calibrated=self._trial("calibrated", self._calibrated()))
            with np.errstate(all="ignore"):
                large = probing.amplified(self._info.description, weights)
                return replace(found, amplified=self._trial("amplified", large))

    def state(self) -> Tensors:
        known = {id(variable) for variable, _ in self._traced.weights.values()}
        found = catalog.normalization_constants(self.model)  # Given values are no variables.
        for _, layer in catalog.named_layers(self.model):
            if isinstance(layer, keras.layers.Normalization):
                known |= set(map(id, layer.weights))
        others = (v for v in self.model.non_trainable_weights if id(v) not in known)
        found |= {compat.path_of(v): v for v in others if tf.as_dtype(v.dtype).is_floating}
        return {name: np.array(value) for name, value in found.items()}

    def _trial(self, name: str, weights: Tensors) -> Trial:
        def values_at(weights: Tensors) -> Tensors:
            self._observer.set_weights(weights)
            return self._batches.values(self._observer)

        rounding = Rounding.of(self.precision).suited_to(values_at, weights)
        moved = values_at(perturbed(weights, rounding.perturbation))
        values = values_at(weights)
        stem = f"{self.precision}-{name}"
        saved = self._files.shared(f"{stem}-values", values)
        return Trial(
            self._files.shared(f"{stem}-weights", weights),
            ForwardPass(values=saved, noise=rounding.noise(values, moved)),
        )

    def _calibrated(self) -> Tensors:
        """The weights with BatchNorm's statistics of a batch, so that activations do not fade."""
        with ExitStack() as stack:
            for _, layer in catalog.named_layers(self.model):
                if isinstance(layer, keras.layers.BatchNormalization):
                    patch(stack, layer, "momentum", 0.0)
            inputs = mapped(tf.constant, self._batches.traced.examples.inputs)
            self._stock.outputs(inputs, training=True)
        return self._observer.weights()


def _has_untrained_statistics(weights: Tensors) -> bool:
    statistics = [value for name, value in weights.items() if name.endswith(STATISTICS)]
    return bool(statistics) and all(np.isin(each, (0, 1)).all() for each in statistics)
