"""Whether runs are of the same experiment and layout, and so can be compared or continued."""

from collections.abc import Iterable
from itertools import combinations
from pathlib import Path
from typing import Any

from twinrun.shared.config.hosts import TASK_KEYS
from twinrun.shared.config.keys import as_flat
from twinrun.shared.config.loading import FACTORIES
from twinrun.shared.config.schema import Config, side_of
from twinrun.shared.errors import InputError, RunError
from twinrun.shared.files import sha256_of
from twinrun.shared.model.pairing import require_paired
from twinrun.shared.train.run_folder import Run

_NO_EFFECT_ON_TRAINING = (
    *("name", "framework", "frameworks", "seeds", "out", "overwrite", "resume", "restarts"),
    *("parity", "python", "bench", "timeline", "tensorboard", *TASK_KEYS),
    *("train.checkpoint_every", "train.checkpoint_seconds", "train.log_weights_every"),
    *("layout.hosts", "layout.ssh_port", "layout.ssh_config", "layout.interface"),
    *("layout.log_placement", "layout.timeout_seconds"),
)
_COMPARED_AS_RUN = ("data.name", "data.path", "layout.threads", "layout.device")
"""Keys for which the results are compared instead, since different values may mean the same."""


def first_difference(
    one: Config, other: Config, ignoring: Iterable[str] = ()
) -> tuple[str, Any, Any] | None:
    """The first key that affects training and differs, with its two values."""
    return _first_unequal(_in_effect(one), _in_effect(other), (*_NO_EFFECT_ON_TRAINING, *ignoring))


def _in_effect(config: Config) -> dict[str, Any]:
    values = as_flat(config)
    if config.model.recipe != "own" or config.model.built_in:
        values |= {"model.recipe": "config", "model.explicit_keys": ()}
    return values


def require_comparable(runs: dict[str, Run]) -> None:
    for earlier, run in combinations(runs.values(), 2):
        if found := _run_difference(earlier, run):
            raise InputError(
                f"{earlier.folder} and {run.folder} differ in {found[0]}: {found[1]} against "
                f"{found[2]}. Only runs of one experiment in one layout can be compared."
            )
    require_paired({label: run.description for label, run in runs.items()})


def require_same_device(runs: Iterable[Run]) -> None:
    if len(devices := {_as_it_ran(run)["layout.device"] for run in runs}) > 1:
        raise RunError(
            f"The runs landed on different devices: {' and '.join(sorted(devices))}. "
            "Set layout.device, and add overwrite=true."
        )


def why_stale(run: Run, config: Config, data_sha256: str) -> str | None:
    """Why a finished run cannot be reused as a run of `config`, or None if it can."""
    if found := first_difference(run.config, config):
        return f"{found[0]} has changed from {found[1]} to {found[2]}"
    if run.result.data_sha256 != data_sha256:
        return "the data has changed"
    if changed := changed_files(run.result.code_sha256):
        return f"the model's code has changed ({changed[0]})"
    return None


def changed_files(hashes: dict[str, str]) -> list[str]:
    return [f for f in hashes if not Path(f).is_file() or sha256_of(Path(f)) != hashes[f]]


def require_same_code(runs: Iterable[Run]) -> None:
    first: dict[str, str] = {}
    for file, digest in (each for run in runs for each in run.result.code_sha256.items()):
        if first.setdefault(file, digest) != digest:
            raise RunError(
                f"{file} was changed while the comparison ran, so its runs are not of one model. "
                "Run it again with overwrite=true."
            )


def _run_difference(one: Run, other: Run) -> tuple[str, Any, Any] | None:
    sides = {side_of(run.config.framework) for run in (one, other)}
    unused = [key for key in FACTORIES if sides != {key.rpartition(".")[2]}]
    unused += [] if sides == {"torch"} else ["semantics"]
    if found := first_difference(one.config, other.config, [*unused, *_COMPARED_AS_RUN]):
        key, first, second = found
        if one.config.name != other.config.name:
            key += f" (experiment {one.config.name} against {other.config.name})"
        return key, first, second
    return _first_unequal(_as_it_ran(one), _as_it_ran(other))


def _first_unequal(
    one: dict[str, Any], other: dict[str, Any], ignored: Iterable[str] = ()
) -> tuple[str, Any, Any] | None:
    prefixes = tuple(f"{key}." for key in ignored)
    for key in one | other:
        if one.get(key) != other.get(key) and not f"{key}.".startswith(prefixes):
            return key, one.get(key), other.get(key)
    return None


def _as_it_ran(run: Run) -> dict[str, Any]:
    result = run.result
    return {
        "data": result.data_sha256,
        "layout.device": result.gpu.name if result.gpu else result.device,
        "layout.threads": result.threads,
        "layout.hosts (their number)": len(result.hosts),
    }
