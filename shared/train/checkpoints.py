"""Checkpoints: written whole or not at all, and verified when read."""

import json
import zlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from safetensors import SafetensorError, safe_open

from twinrun.shared.errors import InputError, RunError
from twinrun.shared.model.description import Tensors
from twinrun.shared.model.state import TrainingState
from twinrun.shared.records import from_json, to_json
from twinrun.shared.train import run_folder

_KEPT = 3


@dataclass(frozen=True, kw_only=True)
class Progress:
    """What a resumed run needs to continue its metrics and to notice changed data or code."""

    epoch_sums: list[float]
    """The loss, correct predictions and samples of the epoch so far."""
    train_seconds: float
    samples_per_second: float
    data_sha256: str
    code_sha256: dict[str, str]


@dataclass(frozen=True)
class Checkpoint:
    """The weights, optimizer state and progress of a run after one step."""

    state: TrainingState
    progress: Progress

    def save(self, folder: Path) -> None:
        state = self.state
        parts = {"weights": state.weights, "optimizer": state.optimizer, "own": state.native}
        tensors = {f"{part}/{name}": v for part in parts for name, v in parts[part].items()}
        for name, value in tensors.items():
            if np.isnan(value).any():
                raise RunError(f"{name} became NaN at step {state.step}. Lower the learning rate.")
        metadata = {
            "step": str(state.step),
            "optimizer": state.optimizer_kind,
            "progress": json.dumps(to_json(self.progress)),
        }
        path = path_of(folder, state.step)
        run_folder.save_tensors(path, tensors, **metadata, crc32=_checksum(tensors, metadata))
        for old in in_folder(folder)[:-_KEPT]:
            old.unlink()

    @classmethod
    def open(cls, path: Path) -> "Checkpoint":
        """Raises `ValueError` for a damaged file."""
        try:
            with safe_open(path, "numpy") as file:
                metadata = file.metadata() or {}
                run_folder.require_known_format(path, int(metadata.pop("format_version")))
                tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
            if metadata.pop("crc32") != _checksum(tensors, metadata):
                raise ValueError("its checksum is wrong")
        except (SafetensorError, OSError, KeyError, TypeError) as error:
            raise ValueError(f"it cannot be read: {error}") from None
        weights, optimizer, native = (
            {n.partition("/")[2]: v for n, v in tensors.items() if n.startswith(f"{part}/")}
            for part in ("weights", "optimizer", "own")
        )
        step = int(metadata["step"])
        state = TrainingState(step, weights, optimizer, metadata["optimizer"], native)
        return cls(state, from_json(Progress, json.loads(metadata["progress"]), "its progress"))


def path_of(folder: Path, step: int) -> Path:
    return folder / run_folder.CHECKPOINTS / f"step-{step:09d}.safetensors"


def in_folder(folder: Path) -> list[Path]:
    """The checkpoints of a run folder, oldest first."""
    return sorted((folder / run_folder.CHECKPOINTS).glob("step-*.safetensors"))


def require_same_shapes(weights: Tensors, model_weights: Tensors) -> None:
    saved, built = ({n: v.shape for n, v in each.items()} for each in (weights, model_weights))
    for name in saved | built:
        if saved.get(name) != built.get(name):
            raise InputError(
                f"The saved weights do not fit this model: {name} is {saved.get(name, 'absent')} "
                f"there and {built.get(name, 'absent')} here. `twinrun check` pairs two models."
            )


def require_same_optimizer(state: TrainingState, kind: str, slots: set[str] | None) -> None:
    """Raises unless the state fits the optimizer. `slots` is None if we cannot map its state."""
    if slots is None or kind != state.optimizer_kind or slots != state.optimizer.keys():
        unmatched = sorted((slots or set()) ^ state.optimizer.keys())
        detail = f": only one has {unmatched[0]}" if unmatched else ""
        raise InputError(
            f"The checkpoint's {state.optimizer_kind} state cannot be handed to this {kind} "
            f"optimizer{detail}. Both must be the same one of Adam, AdamW, Adamax, Nadam, "
            "Adadelta, Adagrad, RMSprop and SGD, and average and accumulate alike."
        )


def _checksum(tensors: Tensors, metadata: dict[str, str]) -> str:
    checksum = zlib.crc32(repr(sorted(metadata.items())).encode())
    for name, value in sorted(tensors.items()):
        checksum = zlib.crc32(f"{name} {value.shape} {value.dtype}".encode(), checksum)
        checksum = zlib.crc32(np.ascontiguousarray(value).data, checksum)
    return f"{checksum:08x}"
