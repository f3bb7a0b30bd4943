"""What the two sides of a check have in common: the batches, and the folder between them."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np
from safetensors import safe_open

from shared.interfaces import Group, Replica, Setup
from shared.job import Job
from shared.parity.measures import Rounding
from shared.plan import Batch
from shared.watchdog import Watchdog

DEFAULT_STEPS = 5
STRESS = 2.0**12
"""The last update gets gradients this much larger, to set off any clipping."""
_EVAL_SAMPLES = 16
_USERS_SCHEDULE, _LONGEST_SCHEDULE = 20_000, 200_000


class TensorFile(Mapping[str, np.ndarray]):
    """Reads a tensor when asked, since a large model's step does not fit in memory twice."""

    def __init__(self, path: Path) -> None:
        self._file = safe_open(path, "numpy")
        self._names = dict.fromkeys(self._file.keys())

    def __getitem__(self, name: str) -> np.ndarray:
        return np.asarray(self._file.get_tensor(name))

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


class CheckedSide:
    def __init__(self, job: Job, setup: Setup, replica: Replica, group: Group) -> None:
        assert job.reference
        self.setup, self.replica, self.group = setup, replica, group
        self.folder, self.plan = job.reference, setup.plan
        self.rounding = Rounding.of(setup.config.precision)
        self.steps = range(1, (setup.config.train.max_steps or DEFAULT_STEPS) + 1)
        data = setup.data
        rows = np.arange(min(_EVAL_SAMPLES, len(data.eval)))
        self.eval_inputs = data.take(data.eval, rows, setup.config.dtype)[0]

    def batch(self, step: int) -> Batch:
        Watchdog(self.setup.config.layout.timeout_seconds).allow_set_up()
        sites = self.replica.description.dropouts
        sites = [replace(site, size=0) if site.fusable else site for site in sites]
        return self.plan.batch(step, self.group.rank, self.setup.data, sites)

    def stress(self, step: int) -> float:
        return STRESS if step == self.steps[-1] > 1 else 1.0

    @property
    def run_length(self) -> int:
        return max(min(self.plan.full_steps, _LONGEST_SCHEDULE), len(self.steps))

    def planned_rates(self) -> np.ndarray:
        """A user's schedule may be meant for a longer run than the config's."""
        optimizer = self.setup.config.optimizer
        least = _USERS_SCHEDULE if optimizer.tf or optimizer.torch else 0
        return self.replica.planned_rates(max(self.run_length, least))

    def tensor_path(self, step: int, what: str) -> Path:
        return self.folder / f"{step}-{what}.safetensors"

    def facts_path(self, step: int) -> Path:
        return self.folder / f"{step}-rank-{self.group.rank}.json"

    def worst_of_all_workers(self, figures: dict[str, float]) -> dict[str, float]:
        every = self.group.gather(figures)
        return {name: float(np.max([each[name] for each in every])) for name in figures}
