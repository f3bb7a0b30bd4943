"""Whether runs are of the same experiment and layout, and so can be compared or continued."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import combinations
from pathlib import Path
from typing import NamedTuple

from twinrun.shared.config.hosts import TASK_KEYS
from twinrun.shared.config.keys import as_flat
from twinrun.shared.config.loading import FACTORIES
from twinrun.shared.config.schema import Config, side_of
from twinrun.shared.data.dataset import Dataset
from twinrun.shared.errors import InputError, RunError
from twinrun.shared.files import sha256_of
from twinrun.shared.train.run_folder import Run

_NO_EFFECT_ON_TRAINING = (
    *("name", "framework", "frameworks", "seeds", "out", "overwrite", "resume", "restarts"),
    *("parity", "python", "bench", "timeline", "tensorboard", *TASK_KEYS),
    *("train.checkpoint_every", "train.checkpoint_seconds", "train.log_weights_every"),
    *("layout.hosts", "layout.ssh_port", "layout.ssh_config", "layout.interface"),
    *("layout.log_placement", "layout.timeout_seconds"),
)
_COMPARED_AS_RUN = ("data.name", "data.path", "data.load", "layout.threads", "layout.device")
"""Keys for which the results are compared instead, since different values may mean the same."""


class Change(NamedTuple):
    """A setting that has different values in two runs."""

    key: str
    old: object
    new: object

    def __str__(self) -> str:
        return f"{self.key} has changed from {self.old} to {self.new}"


def first_change(old: Config, new: Config, ignoring: Iterable[str] = ()) -> Change | None:
    """The first key that affects training and differs."""
    ignored = tuple(f"{key}." for key in (*_NO_EFFECT_ON_TRAINING, *ignoring))
    changes = _changes(_in_effect(old), _in_effect(new))
    return next((each for each in changes if not f"{each.key}.".startswith(ignored)), None)


def require_comparable(runs: list[Run]) -> None:
    """Raises unless finished runs, which the user named, are of one experiment in one layout."""
    for a, b in combinations(runs, 2):
        sides = {side_of(run.config.framework) for run in (a, b)}
        unused = [key for key in FACTORIES if sides != {key.rpartition(".")[2]}]
        unused += [] if sides == {"torch"} else ["semantics"]
        change = first_change(a.config, b.config, [*unused, *_COMPARED_AS_RUN])
        if change and a.config.name != b.config.name:
            key = f"{change.key} (experiment {a.config.name} against {b.config.name})"
            change = change._replace(key=key)
        if change := change or next(_changes(_as_it_ran(a), _as_it_ran(b)), None):
            raise InputError(
                f"{a.folder} and {b.folder} differ in {change.key}: {change.old} against "
                f"{change.new}. Only runs of one experiment in one layout can be compared."
            )


def require_same_device_and_code(runs: list[Run]) -> None:
    """Raises if either changed while one comparison trained its runs."""
    if len(devices := {str(_as_it_ran(run)["layout.device"]) for run in runs}) > 1:
        raise RunError(
            f"The runs landed on different devices: {' and '.join(sorted(devices))}. "
            "Set layout.device, and add overwrite=true."
        )
    first: dict[str, str] = {}
    for file, digest in (each for run in runs for each in run.result.code_sha256.items()):
        if first.setdefault(file, digest) != digest:
            raise RunError(
                f"{file} was changed while the comparison ran, so its runs are not of one model. "
                "Run it again with overwrite=true."
            )


def why_stale(run: Run, config: Config, data: Dataset) -> str | None:
    """Why a finished run cannot be reused as a run of `config`, or None if it can."""
    if change := first_change(run.config, config):
        return str(change)
    if run.result.data_sha256 != data.sha256:
        return "the data has changed"
    if changed := changed_files(run.result.code_sha256):
        return f"the model's code has changed ({changed[0]})"
    return None


def changed_files(hashes: dict[str, str]) -> list[str]:
    return [f for f in hashes if not Path(f).is_file() or sha256_of(Path(f)) != hashes[f]]


def _changes(old: Mapping[str, object], new: Mapping[str, object]) -> Iterator[Change]:
    return (Change(k, old.get(k), new.get(k)) for k in {**old, **new} if old.get(k) != new.get(k))


def _in_effect(config: Config) -> dict[str, object]:
    if config.model.recipe != "own" or config.model.built_in:
        return as_flat(config) | {"model.recipe": "config", "model.explicit_keys": ()}
    return as_flat(config)


def _as_it_ran(run: Run) -> dict[str, str | int]:
    result = run.result
    return {
        "data": result.data_sha256,
        "layout.device": result.gpu.name if result.gpu else result.device,
        "layout.threads": result.threads,
        "layout.hosts (their number)": len(result.hosts),
    }
