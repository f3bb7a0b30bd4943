"""The job that the launcher gives its workers, and the outcome that each reports."""

import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal

from annotated_types import Predicate

from twinrun.shared import errors
from twinrun.shared.config.schema import Config
from twinrun.shared.model.description import Description
from twinrun.shared.model.recipe import Recipe
from twinrun.shared.records import load_record, save_record

Task = Literal[
    "train",
    "time",
    "describe",
    "export",
    "record",
    "replay",
    "allreduce",
    "inputs",
    "signature",
    "convert",
    "port",
    "fit",
    "script",
]
"""`inputs` reads a Keras model's `Signature` without its targets, and `signature` with them.
`script` observes a side's script, and then records or replays its steps. `port` exports the
Keras model's graph, or saves the written module's state dict. `fit` saves the data that a Keras
script gives to that method."""


@dataclass(frozen=True, kw_only=True)
class Place:
    """The host, network address and devices of one process of a job."""

    host: str = "localhost"
    interface: str = "lo"
    address: str = "127.0.0.1"
    port: int = 0
    """Reserved for this process. Rank 0's serves the rendezvous."""
    threads: int = 1
    cores: list[int] = field(default_factory=list)
    gpus: list[str] = field(default_factory=list)
    """As `CUDA_VISIBLE_DEVICES` names them."""
    writes_files: bool = True
    """Whether this is the lowest rank on its file system, which writes the shared files there."""


@dataclass(frozen=True, kw_only=True)
class Job:
    """One task for a group of workers, with all that they need to run it."""

    task: Task
    config: Config
    folder: Path
    """Where the workers write."""
    data: Path | None = None
    default_data: bool = False
    """The user did not choose `data`. A Keras model that it does not fit is an `UnfitDataError`."""
    start_from: Path | None = None
    """A file of initial weights, in the neutral form."""
    checkpoint: Path | None = None
    """The checkpoint to resume from."""
    reference: Path | None = None
    """The folder that `record` fills and `replay` reads, or that `convert`'s two sides share."""
    reference_scratch: Path | None = None
    """For `replay`: the `scratch` of a `record` job beside it, which exists while that runs."""
    keras_recipe: Recipe | None = None
    """The Keras model's optimizer and loss, for a PyTorch model that declares none."""
    guide: Description | None = None
    """The model whose neutral names to take: the Keras model, or that of a resumed run."""
    places: list[Place] = field(default_factory=lambda: [Place()])
    """By rank: the workers, then any parameter servers. Mirrored replicas share one."""
    gpus_shared: bool = False
    launched_at: float = 0.0
    scratch: Path = Path()
    """A temporary folder on each host, through which its agent and its workers communicate."""

    @property
    def on_gpu(self) -> bool:
        return bool(self.places[0].gpus)

    @property
    def checks(self) -> bool:
        return self.task in ("record", "replay")

    @property
    def rpc_timeout(self) -> float:
        """How long the launcher and an agent wait for each other, with a margin over a step's."""
        return self.config.layout.timeout_seconds + 30

    def is_process(self, rank: int) -> bool:
        """Whether `rank` has its own process. Mirrored replicas are threads of rank 0's."""
        return rank < len(self.places)

    def place(self, rank: int) -> Place:
        return self.places[rank if self.is_process(rank) else 0]

    def log(self, rank: int) -> Path:
        return self.folder / "logs" / f"rank-{rank}.log"

    def marker(self, what: Literal["pid", "training", "status", "stage"], rank: int | str) -> Path:
        """The file that holds a rank's pid, exit status or stage, or exists once it is training."""
        return self.scratch / f"{what}-{rank}"

    def report(self, stage: str, rank: int) -> None:
        """Says what the job is doing, for the command's progress line."""
        if rank == 0:
            self.marker("stage", rank).write_text(stage)

    def who(self, rank: int) -> str:
        server = rank - self.config.layout.workers
        role = f"rank {rank}" if server < 0 else f"server {server}"
        return f"{self.config.framework}, {role} on {self.place(rank).host}"

    def save(self) -> None:
        save_record(self.scratch / "job.json", self)

    @classmethod
    def open(cls, scratch: Path) -> "Job":
        return load_record(cls, scratch / "job.json")


@dataclass(frozen=True)
class Failure:
    """A `TwinrunError` as data, so that another process can raise it."""

    class_name: Annotated[str, Predicate(lambda name: hasattr(errors, name))]
    message: str

    @classmethod
    def of(cls, error: Exception) -> "Failure":
        kind = type(error) if isinstance(error, errors.TwinrunError) else errors.RunError
        return cls(kind.__name__, str(error))

    def error(self, prefix: str = "") -> errors.TwinrunError:
        return getattr(errors, self.class_name)(prefix + self.message)


@dataclass(frozen=True)
class Outcome:
    """How one rank of a job ended: with a reply, or with a failure."""

    rank: int
    reply: Any = None
    """As JSON. Its type depends on the task, so `Launcher.run` validates it."""
    failure: Failure | None = None
    ended_at: float = field(default_factory=time.time)
    detected: Literal["frozen", "died", "reported"] = "reported"
    """Unless the worker reported its end, `ended_at` is only when the agent noticed it."""

    @classmethod
    def lost(cls, rank: int, message: str, *, frozen: bool = False) -> "Outcome":
        """The outcome of a worker that died or froze before it could report one."""
        failure = Failure.of(errors.WorkerLostError(message))
        return cls(rank, failure=failure, detected="frozen" if frozen else "died")

    def causal_order(self) -> tuple[bool, bool, float]:
        """Sorts causes first: a frozen worker stalls the others, and a dead one fails them."""
        return self.detected != "frozen", self.detected != "died", self.ended_at

    def save(self, scratch: Path) -> None:
        save_record(scratch / f"outcome-{self.rank}.json", self)

    @classmethod
    def all_in(cls, scratch: Path) -> list["Outcome"]:
        return [load_record(cls, file) for file in scratch.glob("outcome-*.json")]
