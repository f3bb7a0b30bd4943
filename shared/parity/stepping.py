"""What the two sides of a check have in common: the batches, and the folder between them."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import safe_open

from twinrun.shared.distributed.group import Group
from twinrun.shared.distributed.job import Job
from twinrun.shared.distributed.watchdog import Watchdog
from twinrun.shared.model.description import Description
from twinrun.shared.model.recipe import HORIZON
from twinrun.shared.parity.batches import samples_of_steps
from twinrun.shared.parity.measures import Rounding
from twinrun.shared.train.plan import Batch
from twinrun.shared.train.replica import ReplicaSpec

DEFAULT_STEPS = 5
STRESS = 2.0**12
"""The last update gets gradients this much larger, to set off any clipping. Of four steps or
more, the one before it gets them this much smaller, so that a running maximum shows."""
_EVAL_SAMPLES = 16

Replica = Any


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
    def __init__(self, job: Job, spec: ReplicaSpec, replica: Replica, group: Group) -> None:
        assert job.reference
        self.spec, self.replica, self.group = spec, replica, group
        self.folder, self.plan = job.reference, spec.plan
        self.rounding = Rounding.of(spec.config.precision)
        self.description: Description = replica.description
        data, steps = spec.data, spec.config.train.max_steps or DEFAULT_STEPS
        self._samples = samples_of_steps(self.plan, data, steps)
        self.steps = range(1, len(self._samples) + 1)
        rows = np.arange(min(_EVAL_SAMPLES, len(data.eval)))
        self.eval_inputs = data.take(data.eval, rows, spec.config.dtype)[0]

    def batch(self, step: int) -> Batch:
        Watchdog(self.spec.config.layout.timeout_seconds).allow_set_up()
        sites = [replace(s, size=0) if s.fusable else s for s in self.description.dropouts]
        samples = self._samples[step - 1]
        return self.plan.batch_of(samples, step, self.group.rank, self.spec.data, sites)

    def stress(self, step: int) -> float:
        last = self.steps[-1]
        return STRESS if step == last else 1 / STRESS if step == last - 1 > 2 else 1.0

    @property
    def run_length(self) -> int:
        return max(min(self.plan.full_steps, HORIZON), len(self.steps))

    def tensor_path(self, step: int, what: str) -> Path:
        return self.folder / f"{step}-{what}.safetensors"

    def facts_path(self, step: int) -> Path:
        return self.folder / f"{step}-rank-{self.group.rank}.json"

    def worst_of_all_workers(self, figures: dict[str, float]) -> dict[str, float]:
        every = self.group.gather(figures)
        return {name: float(np.max([each[name] for each in every])) for name in figures}
