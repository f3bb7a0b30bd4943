"""The files of a run folder: writing them, and reading them back."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from shared.config.loading import load
from shared.config.schema import Config
from shared.description import Description, Tensors
from shared.errors import InputError, RunError
from shared.files import read_json, replacing

FORMAT_VERSION = 1
CONFIG, METRICS, RESULT, REPORT = "config.yaml", "metrics.jsonl", "result.json", "report.html"
WEIGHTS, MODEL, CHECKPOINTS = "weights.safetensors", "model.json", "checkpoints"
TIMELINE, EVENTS = "timeline.json", "tensorboard"


def save_tensors(path: Path, tensors: Tensors, **metadata: object) -> None:
    # safetensors writes an array's memory as it lies, whatever its strides.
    dense = {name: np.require(value, requirements="C") for name, value in tensors.items()}
    about = {"format_version": FORMAT_VERSION, **metadata}
    with replacing(path) as scratch:
        scratch.touch()
        usual = scratch.stat().st_mode
        try:
            safetensors.numpy.save_file(dense, scratch, {key: str(about[key]) for key in about})
        except safetensors.SafetensorError as error:
            raise RunError(f"Cannot write {path}: {error}. Make room on that disk.") from None
        scratch.chmod(usual)  # safetensors leaves a file that only its owner can read.


def load_tensors(path: Path) -> Tensors:
    return safetensors.numpy.load_file(path)


def read_config(folder: Path, *overrides: str) -> Config:
    return load([f"experiment={folder / CONFIG}", *overrides])


def read_result(folder: Path) -> dict[str, Any]:
    try:
        result: dict[str, Any] = read_json(folder / RESULT)
        version = int(result["format_version"])
    except (FileNotFoundError, NotADirectoryError):
        raise InputError(f"{folder} holds no finished run: it has no {RESULT}.") from None
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"{folder / RESULT} is damaged ({error}). Run it again.") from None
    require_known_format(folder, version)
    return result


def require_known_format(path: Path, version: int) -> None:
    if version > FORMAT_VERSION:
        raise InputError(
            f"{path} has format version {version}, and this twinrun reads up to "
            f"{FORMAT_VERSION}. Upgrade twinrun."
        )


@dataclass(frozen=True)
class Run:
    """A finished run."""

    folder: Path
    config: Config
    result: dict[str, Any]
    description: Description
    steps: list[dict[str, Any]]
    evaluations: list[dict[str, Any]]

    @classmethod
    def open(cls, folder: Path) -> "Run":
        result = read_result(folder)
        if result.get("command") != "run":
            raise InputError(f"{folder} is not a single run. Name the run folders inside it.")
        try:
            text = (folder / METRICS).read_text(encoding="utf-8-sig")
            lines = [json.loads(line) for line in text.splitlines() if line.strip()]
            steps = [line for line in lines if "eval" not in line]
            evaluations = [line for line in lines if "eval" in line]
            if [line["step"] for line in steps] != list(range(1, result["steps"] + 1)):
                raise ValueError(f"{METRICS} does not hold steps 1 to {result['steps']}")
            if not evaluations or evaluations[-1]["eval"] != result["eval"]:
                raise ValueError(f"{METRICS} does not end with the evaluation in {RESULT}")
            description = Description.from_json(read_json(folder / MODEL))
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise InputError(f"The run in {folder} is damaged: {error}. Run it again.") from None
        return cls(folder, read_config(folder), result, description, steps, evaluations)
