"""Observes a script's `DataLoader`s, and spares a dry run their work."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from torch.utils import data

from twinrun.shared.script.monitor import Monitor

_RANDOM_SAMPLERS = data.RandomSampler, data.SubsetRandomSampler, data.WeightedRandomSampler


@dataclass
class _Loader:
    """What is known of a loader from its earlier passes."""

    loader: data.DataLoader[Any]
    length: int | None
    first: Any = None
    last: Any = None
    count: int = 0
    """How many batches it has given in this pass."""
    trained_on: int = 0
    """The last of those that was trained on."""
    sampler_epoch: int | None = None


class Loaders:
    """Once a loader's samples are no longer wanted, it repeats a batch as often as it has any."""

    def __init__(self, monitor: Monitor, before_fetch: Callable[[], None]) -> None:
        self._monitor = monitor
        self._before_fetch = before_fetch
        self._known: dict[int, _Loader] = {}
        self._latest: _Loader | None = None
        self._training: _Loader | None = None

    def iterate(self, loader: data.DataLoader[Any], begin: Any) -> Iterator[Any]:
        """Stands in for `DataLoader.__iter__`, which is `begin`."""
        known = self._known.setdefault(id(loader), _Loader(loader, _length(loader)))
        real = None
        count = known.trained_on = 0
        while count != known.length or self._is_wanted(known):
            self._before_fetch()
            count += 1
            if self._is_wanted(known) or known.length is None:
                real = begin(loader) if real is None else real
                if (batch := next(real, None)) is None:
                    known.length = count - 1
                    break
                known.first = batch if count == 1 else known.first
                known.last = batch if count == known.length else known.last
            else:
                is_last = count == known.length and known.last is not None
                batch = known.last if is_last else known.first
            known.count = count
            self._latest = known
            yield batch
        if known.trained_on == known.length:
            self._monitor.pass_ended()
        self._latest = None

    def evaluated(self) -> None:
        if self._latest is not self._training:  # The loop may take its batches by hand.
            self._latest = None

    def trained(self) -> None:
        """Call this after each training batch, which the latest loader gave."""
        monitor = self._monitor
        if not (known := self._latest):
            return
        known.trained_on = known.count
        if not self._training:
            self._training = known
            monitor.tells_passes = True
            monitor.log.declares_shuffling = _declares_shuffling(known.loader)
        if known.count == 1:
            self._note_epoch(known)
        if known.count == known.length:  # Lightning does not ask for another batch.
            monitor.pass_ended()

    def _is_wanted(self, known: _Loader) -> bool:
        evaluates = known is not self._training and self._monitor.wants_evaluation_data
        return known.first is None or evaluates or self._monitor.wants_training_data

    def _note_epoch(self, known: _Loader) -> None:
        sampler = _sampler(known.loader)
        if isinstance(sampler, data.DistributedSampler) and sampler.shuffle:
            self._monitor.log.lacks_set_epoch |= sampler.epoch == known.sampler_epoch
            known.sampler_epoch = sampler.epoch


def _length(loader: data.DataLoader[Any]) -> int | None:
    with suppress(TypeError):
        return None if isinstance(loader.dataset, data.IterableDataset) else len(loader)
    return None


def _sampler(loader: data.DataLoader[Any]) -> Any:
    return getattr(loader.batch_sampler, "sampler", loader.sampler)


def _declares_shuffling(loader: data.DataLoader[Any]) -> bool | None:
    sampler = _sampler(loader)
    if isinstance(sampler, data.DistributedSampler):
        return sampler.shuffle
    if isinstance(sampler, (*_RANDOM_SAMPLERS, data.SequentialSampler)):
        return isinstance(sampler, _RANDOM_SAMPLERS)
    return None
