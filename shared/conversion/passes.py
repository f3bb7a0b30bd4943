"""The passes in evaluation mode that both sides of a conversion make, and Keras's record."""

from dataclasses import dataclass, replace

import numpy as np

from twinrun.shared.config.schema import Precision
from twinrun.shared.model.description import Description, Tensors
from twinrun.shared.model.info import ModelInfo
from twinrun.shared.model.recipe import Recipe
from twinrun.shared.parity.observer import Observer
from twinrun.shared.parity.trace import ForwardPass, TensorMap
from twinrun.shared.train.plan import HostBatch, evaluation_batch
from twinrun.shared.train.replica import ReplicaSpec

RECORD = "keras.json"
_TRACED_VALUES = 2**17
_PREDICTED_VALUES = 2**20


@dataclass(frozen=True)
class Trial:
    """Keras's passes with one set of weights."""

    weights: TensorMap
    forward: ForwardPass


@dataclass(frozen=True, kw_only=True)
class KerasPasses:
    """What the Keras model computes in one precision."""

    info: ModelInfo
    own: Trial
    amplified: Trial | None = None
    """With weights that make every activation large. Only in the highest precision."""
    calibrated: Trial | None = None
    """Likewise, and only if BatchNorm is untrained: with the statistics of the inputs."""


@dataclass(frozen=True, kw_only=True)
class KerasRecord:
    """All that the PyTorch side needs of the Keras model."""

    passes: dict[Precision, KerasPasses]
    state: TensorMap
    """What lies outside the neutral form, such as a `Normalization` layer's `LAYER/mean`."""
    why_no_float64: str = ""


@dataclass(frozen=True)
class Batches:
    """Samples from all over the data, as many as memory allows."""

    traced: HostBatch
    """The few on which every layer's output is kept."""
    predicted: HostBatch

    @classmethod
    def of(cls, spec: ReplicaSpec, model: Description) -> "Batches":
        train = spec.data.train
        values = sum(each[0].size for each in train.arrays)
        if model.dropout_in_evaluation:  # Its masks would be taken from the shared noise.
            model = replace(model, evaluation_draws=[])

        def batch(budget: int, least: int, most: int) -> HostBatch:
            count = min(max(budget // values, least), most, len(train))
            rows = np.linspace(0, len(train) - 1, count).astype(np.int64)
            return evaluation_batch(spec.config, spec.data, train, rows, model)

        return cls(batch(_TRACED_VALUES, 4, 16), batch(_PREDICTED_VALUES, 8, 256))

    def values(self, observer: Observer) -> Tensors:
        """Each layer's input and output, the `output`s, and the `evaluation`s of `predicted`."""
        predicted = observer.predict(self.predicted).tensors
        return observer.observe(self.traced, gradients=False).tensors | predicted


def in_precision(spec: ReplicaSpec, precision: Precision) -> ReplicaSpec:
    return replace(spec, config=replace(spec.config, precision=precision))


def inference_info(
    description: Description, operations: dict[str, list[str]], low_precision: list[str]
) -> ModelInfo:
    """A model as the forward stage is to see it: without what matters only in training."""
    layers = [replace(layer, frozen=()) for layer in description.layers]
    return ModelInfo(
        description=replace(description, layers=layers, dropouts=[], notes=[]),
        # As for a regression, the stage then takes no softmax or sigmoid to be left to a loss.
        recipe=Recipe(sources={"loss": "config"}, titles={"loss": "squared_error"}),
        untrained=[],
        operations=operations,
        low_precision=low_precision,
    )
