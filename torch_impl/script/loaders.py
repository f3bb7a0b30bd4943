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
    is_at_end: bool = False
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
        self._note_epoch(known)
        real = None
        count = 0
        while count != known.length or self._is_wanted(known):
            self._before_fetch()
            count += 1
            if self._is_wanted(known) or known.length is None:
                real = real or begin(loader)
                if (batch := next(real, None)) is None:
                    known.length = count - 1
                    break
                known.first = batch if count == 1 else known.first
                known.last = batch if count == known.length else known.last
            else:
                is_last = count == known.length and known.last is not None
                batch = known.last if is_last else known.first
            known.is_at_end = count == known.length
            self._latest = known
            yield batch
        if known is self._training:
            self._monitor.pass_ended()

    def trained(self) -> None:
        """Call this after each training batch, which the latest loader gave."""
        monitor = self._monitor
        if self._latest and not self._training:
            self._training = self._latest
            monitor.tells_passes = True
            monitor.log.declares_shuffling = _declares_shuffling(self._latest.loader)
        if self._latest and self._latest.is_at_end:  # Lightning does not ask for another batch.
            monitor.pass_ended()

    def _is_wanted(self, known: _Loader) -> bool:
        evaluates = known is not self._training and self._monitor.wants_evaluation_data
        return known.first is None or evaluates or self._monitor.wants_training_data

    def _note_epoch(self, known: _Loader) -> None:
        sampler = _sampler(known.loader)
        if isinstance(sampler, data.DistributedSampler) and sampler.shuffle:
            if known is self._training and sampler.epoch == known.sampler_epoch:
                self._monitor.log.lacks_set_epoch = True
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
