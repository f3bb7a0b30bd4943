"""What one worker of a script was seen to do. It is plain data, alike for both frameworks."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, get_args

import numpy as np

from twinrun.shared.config.schema import Side
from twinrun.shared.model.description import Tensors
from twinrun.shared.parity.trace import TensorMap
from twinrun.shared.records import load_record

WRITTEN = "written"
"""The folder, beside a side's logs, that gets the files that its script writes."""
Part = Literal["input", "target", "weight"]
PARTS: tuple[Part, ...] = get_args(Part)
"""In the order of `Examples`."""
RuleKind = Literal["early_stopping", "plateau"]
LOSS, OTHER_METRIC, UNKNOWN_METRIC = "the loss", "another metric", "unknown"
"""What a rule's `metric` may be."""
LoopFault = Literal[
    "stale_gradients",
    "lost_gradients",
    "plateau_each_batch",
    "starts_in_eval_mode",
    "trains_in_eval_mode",
    "evaluates_in_train_mode",
]


def log_path(folder: Path, side: Side, rank: int) -> Path:
    return folder / f"{side}-script-rank-{rank}.json"


def of_part(arrays: Tensors, part: Part) -> Tensors:
    """The arrays of a batch whose names, such as `input 0`, begin with `part`."""
    return {name: array for name, array in arrays.items() if name.startswith(part)}


@dataclass(frozen=True, kw_only=True)
class Samples:
    """The samples that reached the model, in training or in its first evaluation."""

    names: list[str]
    """Of a batch's arrays, in their order."""
    tensors: TensorMap
    """Each of `names`, with a row for each distinct sample; `kept`, a hash of each such row; and
    `keys`, the hash of every sample in the order in which they came."""
    sizes: list[int]
    """Of each batch."""
    cut_short: bool
    """More samples came than were looked at or kept."""

    @property
    def arrays(self) -> Tensors:
        return {name: self.tensors[name] for name in self.names}


@dataclass(frozen=True, kw_only=True)
class ProbedUpdate:
    """An update that really ran. Each list has some values of each trained tensor."""

    scale: float
    """What twinrun multiplied the gradients by as they were computed."""
    local: list[list[float]]
    """This worker's gradients, summed over the update's backward passes."""
    given: list[list[float]]
    """The gradients that the optimizer got."""
    norms: list[float]
    """Of the whole tensors of `given`, as clipping measures them."""
    before: list[list[float]]
    after: list[list[float]]


@dataclass(frozen=True)
class Rule:
    """Early stopping or a plateau rule, with its settings as Keras means them."""

    kind: RuleKind
    settings: dict[str, float | str]
    """Those that are known. `data` is what its metric is measured on: training or validation."""

    @property
    def patience(self) -> float:
        return float(self.settings["patience"])


@dataclass(frozen=True)
class Incident:
    """The first update at which something happened, and the modules that it concerned."""

    update: int
    modules: list[str] = field(default_factory=list)


@dataclass(kw_only=True)
class ScriptLog:
    """One worker's record of a script, filled in as it runs."""

    side: Side
    obstacle: str = ""
    """Why the script could not be followed. The rest is then incomplete."""
    train: Samples | None = None
    evaluation: Samples | None = None
    evaluates_periodically: bool = False
    """Training went on after the first evaluation."""
    update_sizes: list[list[int]] = field(default_factory=list)
    """The batch sizes of each update whose samples were looked at."""
    pass_ends: list[int] = field(default_factory=list)
    """How many batches had been trained on at the end of each whole pass over the data."""
    streams: bool = False
    """Its epochs are cut from a stream, so that no batch is short and no sample dropped."""
    declares_shuffling: bool | None = None
    shuffles_arrays: bool = False
    """`fit` was given arrays to shuffle."""
    lacks_set_epoch: bool = False
    reached_epoch_end: bool = False
    rates: TensorMap | None = None
    """`rates`: a row for each parameter group, and a column for each update."""
    updates: int = 0
    """How many were followed. `rates` may go further, by the script's schedulers."""
    ended: bool = False
    """Its training ended after `updates`."""
    probes: list[ProbedUpdate] = field(default_factory=list)
    replays_step: bool = False
    """The check runs the script's own step, so what it does to gradients need not be worked out."""
    horovod_optimizer: bool = False
    keras_major: int = 0
    faults: dict[LoopFault, Incident] = field(default_factory=dict)
    changes_weights: bool = False
    """Its own code changes the weights, apart from the optimizer."""
    changes: list[str] = field(default_factory=list)
    """What else it changed as it went on, which single steps do not stand for."""
    rules: list[Rule] = field(default_factory=list)
    schedules_rate: bool = False
    """A scheduler that follows no metric made each change of its rate."""
    may_stop_by_hand: bool = False
    """Its code may hold early stopping or a plateau rule that is written by hand."""
    warnings: list[str] = field(default_factory=list)
    not_looked_at: list[str] = field(default_factory=list)

    @property
    def is_whole(self) -> bool:
        """Whether `updates` is the run's length. Early stopping by hand may end a dry run."""
        return self.ended and not self.may_stop_by_hand

    @property
    def batch_size(self) -> int:
        return max(size for sizes in self.update_sizes for size in sizes)

    @property
    def update_size(self) -> int:
        return max(map(sum, self.update_sizes))

    @property
    def accumulation(self) -> int:
        """How many batches make a full update."""
        return len(max(self.update_sizes, key=sum))

    @property
    def rate_table(self) -> np.ndarray:
        assert self.rates
        return self.rates["rates"]

    @property
    def read_a_pass(self) -> bool:
        """Whether the samples of a whole pass were looked at, or else all that there were."""
        assert self.train
        return (
            len(self.train.sizes) >= self.pass_ends[0]
            if self.pass_ends
            else not self.train.cut_short
        )

    def rule(self, kind: str) -> Rule | None:
        return next((rule for rule in self.rules if rule.kind == kind), None)


def load_logs(folder: Path, side: Side, workers: int) -> list[ScriptLog]:
    return [load_record(ScriptLog, log_path(folder, side, rank)) for rank in range(workers)]
