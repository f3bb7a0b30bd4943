"""Checkpoints: written whole or not at all, and verified when read."""

import dataclasses
import json
import zlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from safetensors import SafetensorError, safe_open

from twinrun.shared.errors import InputError, RunError
from twinrun.shared.model.description import Tensors
from twinrun.shared.model.state import TrainingState
from twinrun.shared.train import run_folder

_KEPT = 3
_PARTS = ("weights", "optimizer", "own")


@dataclass(frozen=True, kw_only=True)
class Progress:
    """What the records need, to go on as if never interrupted."""

    epoch_sums: list[float]
    train_seconds: float
    samples_per_second: float
    data_sha256: str
    code_sha256: dict[str, str]


@dataclass(frozen=True)
class Checkpoint:
    state: TrainingState
    progress: Progress

    def save(self, folder: Path) -> None:
        state = self.state
        tensors = {f"{p}/{name}": v for p in _PARTS for name, v in getattr(state, p).items()}
        if spoilt := [name for name, value in tensors.items() if np.isnan(value).any()]:
            raise RunError(f"{spoilt[0]} became NaN at step {state.step}. Lower the learning rate.")
        about = {
            "step": str(state.step),
            "optimizer": state.optimizer_kind,
            "progress": json.dumps(dataclasses.asdict(self.progress)),
        }
        path = path_of(folder, state.step)
        run_folder.save_tensors(path, tensors, **about, crc32=_checksum(tensors, about))
        for old in in_folder(folder)[:-_KEPT]:
            old.unlink()

    @classmethod
    def open(cls, path: Path) -> "Checkpoint":
        """Raises `ValueError` for a damaged file."""
        try:
            with safe_open(path, "numpy") as file:
                about = file.metadata() or {}
                run_folder.require_known_format(path, int(about.pop("format_version")))
                tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
            if about.pop("crc32") != _checksum(tensors, about):
                raise ValueError("its checksum is wrong")
        except (SafetensorError, OSError, KeyError, TypeError) as error:
            raise ValueError(f"it cannot be read: {error}") from None
        weights, optimizer, own = (
            {n.partition("/")[2]: v for n, v in tensors.items() if n.startswith(f"{part}/")}
            for part in _PARTS
        )
        state = TrainingState(int(about["step"]), weights, optimizer, about["optimizer"], own)
        return cls(state, Progress(**json.loads(about["progress"])))


def path_of(folder: Path, step: int) -> Path:
    return folder / run_folder.CHECKPOINTS / f"step-{step:09d}.safetensors"


def in_folder(folder: Path) -> list[Path]:
    """Oldest first."""
    return sorted((folder / run_folder.CHECKPOINTS).glob("step-*.safetensors"))


def require_fitting(weights: Tensors, own: Tensors) -> None:
    saved, built = ({n: v.shape for n, v in each.items()} for each in (weights, own))
    for name in saved | built:
        if saved.get(name) != built.get(name):
            raise InputError(
                f"The saved weights do not fit this model: {name} is {saved.get(name, 'absent')} "
                f"there and {built.get(name, 'absent')} here. `twinrun check` pairs two models."
            )


def require_same_optimizer(state: TrainingState, kind: str, slots: set[str] | None) -> None:
    """`slots` is None for an optimizer whose state has no neutral form."""
    if slots is None or kind != state.optimizer_kind or slots != state.optimizer.keys():
        apart = sorted((slots or set()) ^ state.optimizer.keys())
        detail = f": only one has {apart[0]}" if apart else ""
        raise InputError(
            f"The checkpoint's {state.optimizer_kind} state cannot be handed to this {kind} "
            f"optimizer{detail}. Both must be the same one of Adam, AdamW, Adadelta, RMSprop "
            "and SGD."
        )


def _checksum(tensors: Tensors, about: dict[str, str]) -> str:
    checksum = zlib.crc32(repr(sorted(about.items())).encode())
    for name, value in sorted(tensors.items()):
        checksum = zlib.crc32(f"{name} {value.shape} {value.dtype}".encode(), checksum)
        checksum = zlib.crc32(np.ascontiguousarray(value).data, checksum)
    return f"{checksum:08x}"
