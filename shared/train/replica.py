"""A replica is one worker's model, loss and optimizer. This is its interface to shared code."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Literal, NamedTuple, Protocol

import numpy as np

from twinrun.shared.config.schema import Config
from twinrun.shared.data.dataset import Dataset, Examples
from twinrun.shared.model.description import NAMING, PROBE_SAMPLES, Description, Tensors
from twinrun.shared.model.factories import Factories
from twinrun.shared.model.info import ModelInfo
from twinrun.shared.model.recipe import Recipe
from twinrun.shared.model.state import TrainingState
from twinrun.shared.train.divisor import Divisor, find_divisor
from twinrun.shared.train.plan import HostBatch, Plan, evaluation_batch

_MAX_BYTES_ON_DEVICE = 4 * 2**30
_LOSS_PRECISION = {"float64": 1e-6, "float32": 1e-4, "bfloat16": 1e-2}


@dataclass(frozen=True, kw_only=True)
class ReplicaSpec:
    """The config, data and options from which a framework builds a model and its optimizer."""

    config: Config
    data: Dataset
    on_gpu: bool = False
    disable_fused_dropout: bool = False
    """Switch off the dropout inside fused kernels, whose masks cannot be shared."""
    defer_gradient_hooks: bool = False
    """Take gradient hooks out of the backward pass, for the check to apply them itself."""
    unround_constants: bool = False
    """Give a port Keras's `Normalization` constants where its own differ by rounding alone."""
    keras_recipe: Recipe | None = None
    """The Keras model's optimizer and loss, for a PyTorch model that declares none."""
    guide: Description | None = None
    """The model whose neutral names to take: the Keras model, or that of the resumed run."""
    factories: Factories = field(default_factory=Factories)

    def for_check(self) -> "ReplicaSpec":
        return replace(
            self, disable_fused_dropout=True, defer_gradient_hooks=True, unround_constants=True
        )

    @cached_property
    def plan(self) -> Plan:
        return Plan(self.config, len(self.data.train))

    @property
    def data_on_device(self) -> bool:
        arrays = self.data.train.arrays
        return self.on_gpu and sum(each.nbytes for each in arrays) <= _MAX_BYTES_ON_DEVICE

    @property
    def naming(self) -> int:
        """The rules for neutral names: the present ones, or those of the run that is resumed."""
        return self.guide.naming if self.guide else NAMING

    def probe(self) -> Examples:
        """A small batch, for tracing the model."""
        rows = np.arange(PROBE_SAMPLES) % len(self.data.train)
        return self.data.take(self.data.train, rows, self.config.dtype)

    def find_divisor(
        self, replica: "Trainable", recipe: Recipe, declared: Sequence[Divisor] = ()
    ) -> tuple[Divisor | None, list[str]]:
        """What the replica's loss divides by, if a batch is split at all, and any warning."""

        def loss_of(rows: np.ndarray) -> float:
            data = self.data
            config = replace(self.config, dropout="shared")
            batch = evaluation_batch(config, data, data.train, rows, replica.description)
            return replica.evaluate(batch).loss

        terms = recipe.loss_specs
        plain = recipe.sources["loss"] == "config" or (
            terms is not None and all(term.ignore_class is None for term in terms)
        )
        declared = [*declared, *(Divisor(ignored=term.ignore_class) for term in terms or ())]
        if plain or not self.plan.splits_batches:
            return None, []
        return find_divisor(self.data, loss_of, _LOSS_PRECISION[self.config.precision], declared)


class EvalMetrics(NamedTuple):
    """The metrics of one batch in evaluation mode."""

    loss: float
    penalty: float
    correct: float
    squared_error: float
    """A regression's mean squared error, whatever its loss; otherwise 0."""


class Execution(NamedTuple):
    """How the steps run, and why that is not as `capture` or `compile` asked."""

    mode: Literal[
        "eager", "torch.compile", "cuda graph", "cuda graph, eager update", "tf.function", "xla"
    ]
    note: str | None = None


class Trainable(Protocol):
    """A replica as the training loop sees it."""

    @property
    def description(self) -> Description: ...

    @property
    def divisor(self) -> Divisor | None:
        """What its loss divides by, unless that is the number of samples."""

    @property
    def data_on_device(self) -> bool:
        """Whether it holds the training set on its device, and cuts batches and masks there."""

    @property
    def execution(self) -> Execution: ...

    def info(self, *, with_spec: bool = False) -> ModelInfo:
        """Describes the model. `with_spec` adds `Recipe.optimizer_spec`, which is slow to make."""

    def weights(self) -> Tensors: ...

    def set_weights(self, weights: Tensors) -> None: ...

    def state(self, step: int) -> TrainingState: ...

    def restore(self, state: TrainingState) -> None: ...

    def evaluate(self, batch: HostBatch) -> EvalMetrics: ...

    def finalize(self) -> None:
        """With `use_ema`, replaces the weights with their averages, as `fit` does at its end."""

    def profiled(self, trace: Path) -> AbstractContextManager[None]:
        """Runs the block under the framework's profiler, and writes a Chrome trace."""

    def peak_device_bytes(self) -> int | None: ...


class Exportable(Protocol):
    """A replica as `twinrun export` sees it."""

    def set_unnamed(self, native: Tensors) -> list[str]:
        """Sets the model's tensors that have no neutral name. Returns those left unset."""

    def export(self, folder: Path) -> None:
        """Saves the model as the plain framework loads it."""
