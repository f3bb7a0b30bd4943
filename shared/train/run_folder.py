"""The files of a run folder: writing them, and reading them back."""

import errno
import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from twinrun.shared.config.loading import HEADER, load_settings
from twinrun.shared.config.schema import Config
from twinrun.shared.errors import InputError, RunError
from twinrun.shared.files import read_json, replacing
from twinrun.shared.model.description import Description, Tensors
from twinrun.shared.records import from_json

FORMAT_VERSION = 1
CONFIG, METRICS, RESULT, REPORT = "config.yaml", "metrics.jsonl", "result.json", "report.html"
WEIGHTS, MODEL, CHECKPOINTS = "weights.safetensors", "model.json", "checkpoints"
TIMELINE, EVENTS = "timeline.json", "tensorboard"

# What readers rely on, as `_require` takes it.
_NUMBER = int | float
_FIGURES = {"loss": _NUMBER, "accuracy": _NUMBER | None}
_EVAL = _FIGURES | {"samples": int}
_STEP_LINE = _FIGURES | {"step": int, "seconds": _NUMBER}
_EVAL_LINE = {"step": int, "eval": _EVAL, "seconds": _NUMBER}
_RESULTS: dict[str, dict[Any, Any]] = {
    "run": {
        **dict.fromkeys(("framework", "transport", "device", "data_sha256"), str),
        **dict.fromkeys(("seed", "steps", "workers", "threads"), int),
        **dict.fromkeys(("samples_per_second", "startup_seconds"), _NUMBER),
        **dict.fromkeys(("code_sha256", "versions"), dict),
        "hosts": [str],
        "notes": [str],
        "eval": _EVAL,
        "initializers": {str: [_NUMBER | None]},
        "communication_share": _NUMBER | None,
        "gpu": dict | None,
        "hardware": {"cpu": str, "cores": int | None},
    },
    "compare": {
        "frameworks": [str],
        "seeds": [int],
        "runs": {str: {"evals": [_EVAL]}},
        "data_sha256": str,
    },
}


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


@contextmanager
def reading(path: Path, fix: str = "Put it back, or run it again.") -> Iterator[None]:
    """Turns what a missing or damaged file makes the block raise into an error that names it."""
    try:
        yield
    except FileNotFoundError:
        raise InputError(f"{path} is missing. {fix}") from None
    except OSError as error:
        if error.errno == errno.ENAMETOOLONG:
            raise
        raise InputError(f"Cannot read {path}: {error.strerror or error}. {fix}") from None
    except KeyError as error:
        raise InputError(f"{path} is damaged: it lacks {error}. {fix}") from None
    except (ValueError, TypeError, AttributeError, safetensors.SafetensorError) as error:
        cause = error if path.stat().st_size else "it is empty"
        raise InputError(f"{path} is damaged: {cause}. {fix}") from None


def _require(value: Any, form: Any, name: str) -> None:
    """`form` is a type, `[form of each item]`, `{key: its form}` or `{str: form of each value}`."""
    if not isinstance(value, type(form) if isinstance(form, dict | list) else form):
        raise ValueError(f"{name} cannot be {value!r:.40}")
    if isinstance(form, list):
        for item in value:
            _require(item, form[0], f"an item of {name}")
    elif isinstance(form, dict):
        for key, inner in (dict.fromkeys(value, form[str]) if str in form else form).items():
            _require(value[key], inner, key)


def require_metrics_line(line: Any) -> None:
    """For use inside `reading`."""
    _require(line, dict, "a line")
    _require(line, _EVAL_LINE if "eval" in line else _STEP_LINE, "a line")


def read_config(folder: Path, overrides: dict[str, str] | None = None) -> Config:
    with reading(folder / CONFIG):
        text = (folder / CONFIG).read_bytes()
        # Cut off at a line's end it is still YAML, and defaults would stand in for the rest.
        if HEADER.encode().startswith(text[: len(HEADER)]) and b"\npython:" not in text:
            raise ValueError("it is cut short")
    return load_settings({"experiment": str(folder / CONFIG)} | (overrides or {}))


def read_description(folder: Path) -> Description:
    with reading(folder / MODEL):
        saved = read_json(folder / MODEL)
        _require(saved, {"layers": [{"name": str, "own_name": str, "kind": str}]}, "its content")
        return from_json(Description, saved, "its content")


def read_result(folder: Path) -> dict[str, Any]:
    with reading(folder / RESULT):
        if not (folder / RESULT).exists():
            raise InputError(f"{folder} holds no finished run: it has no {RESULT}.")
        result: dict[str, Any] = read_json(folder / RESULT)
        _require(result, {"format_version": int}, "its content")
        require_known_format(folder, result["format_version"])
        _require(result, _RESULTS.get(result["command"], {}), "its content")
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
        with reading(folder / METRICS):
            text = (folder / METRICS).read_text(encoding="utf-8-sig")
            lines = [json.loads(line) for line in text.splitlines() if line.strip()]
            for line in lines:
                require_metrics_line(line)
            steps = [line for line in lines if "eval" not in line]
            evaluations = [line for line in lines if "eval" in line]
            if [line["step"] for line in steps] != list(range(1, result["steps"] + 1)):
                raise ValueError(f"it does not hold steps 1 to {result['steps']}")
            if not evaluations or evaluations[-1]["eval"] != result["eval"]:
                raise ValueError(f"it does not end with the evaluation in {RESULT}")
        description = read_description(folder)
        return cls(folder, read_config(folder), result, description, steps, evaluations)
