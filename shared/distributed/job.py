"""What a command hands to its workers, and how each says how it ended."""

import dataclasses
import json
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from twinrun.shared import errors
from twinrun.shared.config.keys import build
from twinrun.shared.config.schema import Config
from twinrun.shared.files import read_json, write_text

Task = Literal["train", "time", "describe", "export", "record", "replay", "allreduce"]


@dataclass(frozen=True, kw_only=True)
class Place:
    """Where one process of a job runs."""

    host: str = "localhost"
    interface: str = "lo"
    address: str = "127.0.0.1"
    port: int = 0
    """Kept free for it. The workers meet at rank 0's."""
    threads: int = 1
    cores: list[int] = dataclasses.field(default_factory=list)
    gpus: list[str] = dataclasses.field(default_factory=list)
    """As `CUDA_VISIBLE_DEVICES` names them."""
    keeps_files: bool = True
    """It is the first process that sees its folder, so it writes what all there read."""


@dataclass(frozen=True, kw_only=True)
class Job:
    task: Task
    config: Config
    folder: Path
    """Where the workers write."""
    data: Path | None = None
    start_from: Path | None = None
    """A file of initial weights, in the neutral form."""
    checkpoint: Path | None = None
    """To go on from."""
    reference: Path | None = None
    """The folder that `record` fills and `replay` reads."""
    keras_recipe: dict[str, Any] | None = None
    """A `Recipe`, for a PyTorch model that declares none."""
    places: list[Place] = dataclasses.field(default_factory=lambda: [Place()])
    """By rank: the workers, then any parameter servers. Mirrored replicas share one."""
    gpus_shared: bool = False
    launched_at: float = 0.0
    scratch: Path = Path()
    """Where a host's workers and their agent leave word for each other."""

    @property
    def on_gpu(self) -> bool:
        return bool(self.places[0].gpus)

    def is_process(self, rank: int) -> bool:
        """False for a mirrored replica after the first."""
        return rank < len(self.places)

    def place(self, rank: int) -> Place:
        return self.places[rank if self.is_process(rank) else 0]

    def log(self, rank: int) -> Path:
        return self.folder / "logs" / f"rank-{rank}.log"

    def marker(self, what: Literal["pid", "training", "status"], rank: int | str) -> Path:
        return self.scratch / f"{what}-{rank}"

    def who(self, rank: int) -> str:
        server = rank - self.config.layout.workers
        role = f"rank {rank}" if server < 0 else f"server {server}"
        return f"{self.config.framework}, {role} on {self.place(rank).host}"

    def as_json(self) -> dict[str, Any]:
        fields = dataclasses.asdict(self)
        return fields | {name: str(v) for name, v in fields.items() if isinstance(v, Path)}

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Job":
        names = ("folder", "data", "start_from", "checkpoint", "reference", "scratch")
        paths = {name: Path(fields[name]) for name in names if fields[name]}
        places = [Place(**place) for place in fields["places"]]
        typed: dict[str, Any] = {**paths, "config": build(fields["config"]), "places": places}
        return cls(**fields | typed)

    def save(self) -> None:
        (self.scratch / "job.json").write_text(json.dumps(self.as_json()))

    @classmethod
    def open(cls, scratch: Path) -> "Job":
        return cls.from_json(read_json(scratch / "job.json"))


@dataclass(frozen=True)
class Outcome:
    rank: int
    value: Any
    """What the worker hands back, or the message of its error."""
    error: str | None = None
    """The name of a class in `shared.errors`."""
    ended_at: float = dataclasses.field(default_factory=time.time)
    known: Literal["frozen", "gone", "recorded"] = "recorded"
    """How its end is known. Of the first two, `ended_at` is only when it was noticed."""

    @classmethod
    def failure(cls, rank: int, error: errors.TwinrunError) -> "Outcome":
        return cls(rank, str(error), type(error).__name__)

    @classmethod
    def loss(cls, rank: int, message: str, *, frozen: bool = False) -> "Outcome":
        """Of a worker that could not record its own end."""
        error = errors.WorkerLostError.__name__
        return cls(rank, message, error, known="frozen" if frozen else "gone")

    def causal_order(self) -> tuple[bool, bool, float]:
        """A frozen worker stalls the others, and one that is gone makes the others raise."""
        return self.known != "frozen", self.known != "gone", self.ended_at

    def save(self, scratch: Path) -> None:
        write_text(scratch / f"outcome-{self.rank}.json", json.dumps(vars(self)))  # Keeps NaN.

    @classmethod
    def all_in(cls, scratch: Path) -> list["Outcome"]:
        return [cls(**read_json(file)) for file in scratch.glob("outcome-*.json")]

    @property
    def status(self) -> errors.ExitStatus:
        return getattr(errors, self.error).status if self.error else errors.ExitStatus.OK

    def raise_error(self) -> None:
        if self.error:
            raise getattr(errors, self.error)(self.value)
