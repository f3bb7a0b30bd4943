"""A trace: what one worker of one side computed in the steps of a check.

It is plain data, and does not say which loop made it. Tensors are in the neutral form. Noise is how
far rounding alone moves a tensor; only the reference's counts, so that no fault of the candidate
can widen its own tolerance.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from pydantic import GetPydanticSchema
from safetensors import safe_open

from twinrun.shared.model.gradients import SparseRows
from twinrun.shared.model.info import ModelInfo
from twinrun.shared.model.optimizer import OptimizerSettings
from twinrun.shared.parity.measures import Measure


@lru_cache(maxsize=16)
def _opened(path: Path, *_version: int) -> Any:
    """A deep model's header takes longer to parse than most of its tensors take to read."""
    return safe_open(path, "numpy", backend="pread")


@dataclass(frozen=True)
class TensorFile(Mapping[str, np.ndarray]):
    """A safetensors file, read a tensor at a time: a large model's trace does not fit in memory."""

    path: Path = Path()
    names: tuple[str, ...] = ()

    @classmethod
    def open(cls, path: Path) -> "TensorFile":
        return cls(path, tuple(safe_open(path, "numpy").keys()))

    @cached_property
    def _known(self) -> frozenset[str]:
        return frozenset(self.names)

    def __getitem__(self, name: str) -> np.ndarray:
        if name not in self:
            raise KeyError(name)
        status = self.path.stat()
        return np.asarray(_opened(self.path, status.st_ino, status.st_mtime_ns).get_tensor(name))

    def __contains__(self, name: object) -> bool:
        return name in self._known

    def __iter__(self) -> Iterator[str]:
        return iter(self.names)

    def __len__(self) -> int:
        return len(self.names)


TensorMap = Annotated[Mapping[str, np.ndarray], GetPydanticSchema(lambda _, of: of(TensorFile))]
"""Tensors by name. In a saved trace they are a `TensorFile`."""
_NONE = TensorFile()
EVALUATION_LOSS = "evaluation loss"
CONSTRAINT_EPSILON = 1e-7
"""What Keras's constraints add to a norm before they divide by it, even within their limit."""


@dataclass(frozen=True, kw_only=True)
class ForwardPass:
    """A forward pass over this worker's batch."""

    values: TensorMap
    """Each `LAYER/input` and `LAYER/output`, the model's `output`s, and its `evaluation` ones."""
    loss: float = 0.0
    penalty: float = 0.0
    terms: list[tuple[float, float]] = field(default_factory=list)
    """The weight and the value of each term of a compiled Keras loss."""
    agreed_layers: list[Measure] | None = None
    """The candidate's measures, if all agreed as the step was taken. `values` then has no layer."""
    from_reference: TensorMap = _NONE
    """The candidate's values if each layer goes on from the reference's. Only if they differ."""
    noise: dict[str, float] = field(default_factory=dict)
    """Of the values, the `loss` and BatchNorm's running statistics."""
    overflows: list[str] = field(default_factory=list)
    """The functions that would have given an infinity in float32."""

    @property
    def total(self) -> float:
        return self.loss + self.penalty


@dataclass(frozen=True, kw_only=True)
class BackwardPass:
    """A step's gradients, once the workers have combined them."""

    gradients: TensorMap
    sparse_indices: TensorMap = _NONE
    sparse_values: TensorMap = _NONE
    noise: dict[str, float] = field(default_factory=dict)
    local: TensorMap = _NONE
    """The reference's gradients on this worker alone."""
    hooked: TensorMap = _NONE
    """The candidate's gradients after its gradient hooks, for the tensors that have any."""
    kink_jumps: dict[str, float] = field(default_factory=dict)
    """How far the candidate's gradients jump at a nearby kink. Measured only if they differ."""
    at_limit: bool = False
    """The reference's `train_step` has clipped them: far larger ones come out just as large."""

    @property
    def sparse(self) -> dict[str, SparseRows]:
        values = self.sparse_values
        return {name: SparseRows(each, values[name]) for name, each in self.sparse_indices.items()}


@dataclass(frozen=True)
class Update:
    """The weights and the optimizer's state after an update."""

    weights: TensorMap
    state: TensorMap
    dense: bool = False
    """Unlike in Keras's `fit`, a sparse gradient's repeated rows were summed first."""
    unconstrained: bool = False
    """Unlike in Keras's `fit`, the weights' constraints were not applied."""


@dataclass(frozen=True, kw_only=True)
class TraceStep:
    """One training step. Both sides start it from the reference's weights."""

    number: int
    batch: TensorMap
    """This worker's `inputs`, `targets` and `weights`. Several of one have their keys behind it."""
    share: float = 1.0
    """This worker's fraction of the global batch."""
    before: TensorMap
    """The weights at its start."""
    forward: ForwardPass
    backward: BackwardPass
    global_loss: float
    penalty: float = 0.0
    optimizer: dict[str, OptimizerSettings]
    gradient_scale: float = 1.0
    """Both optimizers are given the reference's gradients, times this."""
    update: Update
    alternatives: list[Update] = field(default_factory=list)
    """What the reference's update would be, were it made in the way of a typical port."""
    bessel_terms: TensorMap = _NONE
    """By BatchNorm layer, the unbiased variance of the reference's batch less the biased one."""
    changed_by_hooks: list[str] = field(default_factory=list)
    """The tensors whose gradient a hook changed on its way to the candidate's optimizer."""
    same_shard: bool = False
    """Several workers were all fed the same samples."""
    workers_agree: bool = True
    """All workers hold the same weights after the update."""

    @property
    def classifies(self) -> bool:
        return "targets" in self.batch and self.batch["targets"].dtype.kind != "f"


@dataclass(frozen=True)
class ConfidentLoss:
    """The loss with the last layers' weights times `gain`, so that the model is sure of itself."""

    gain: float
    loss: float
    penalty: float


@dataclass(frozen=True, kw_only=True)
class Probes:
    """Extra passes over the first batch, for what the steps of an untrained model do not reach."""

    amplified: ForwardPass
    """With weights that make every activation large."""
    outputs: TensorMap
    """`fitted output`s, near the targets; and `dropout`, the first output with fused dropout on."""
    fitted_loss: float | None
    """The loss of the `fitted` outputs. None if the sides cannot be compared on them."""
    confident: ConfidentLoss | None = None
    """It stands for `fitted_loss` where outputs cannot be put into a loss."""
    constrained: TensorMap | None = None
    """What the reference's constraints make of the weights of their probe. None if unknown."""
    gradient_norm: float | None = None
    """Of the gradients with `amplified`'s weights. Only if the reference has a `train_step`."""


@dataclass(frozen=True, kw_only=True)
class Constraints:
    """What the probe of constraints found in the candidate's update."""

    proven: list[str] = field(default_factory=list)
    """The tensors that it constrains as the reference does."""
    proven_layers: list[str] = field(default_factory=list)
    """The layers that have no other tensor with a constraint."""
    wrong: list[Measure] = field(default_factory=list)
    """For each tensor that it changes in another way."""


@dataclass(frozen=True, kw_only=True)
class Trace:
    """All that the comparator knows of one worker of one side."""

    framework: str
    info: ModelInfo
    initial_weights: TensorMap
    """Those that the model made or loaded itself, before twinrun replaced them."""
    steps: list[TraceStep]
    schedule: TensorMap
    """`rates`: the planned learning rates, a row a parameter group and a column a step."""
    run_length: int
    """How many steps the experiment has. The schedule may go further."""
    probes: Probes | None = None
    runs_hooks: bool = False
    """A `LightningModule`'s hooks ran around its updates."""
    clips_in_backward: bool = False
    """Its clipping stands for that of the reference's `train_step`, and is in its gradients."""
    constraints: Constraints = field(default_factory=Constraints)

    @property
    def updates_by_user(self) -> bool:
        """Whether the user's code takes part in an update."""
        return self.runs_hooks or self.info.recipe.sources["optimizer"] in ("factory", "model")
