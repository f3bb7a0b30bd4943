"""A run's schedule. A step's samples and rate follow from its number, which counts from 1."""

import math
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from twinrun.shared.config.schema import Config, is_asynchronous
from twinrun.shared.data.arrays import mapped
from twinrun.shared.data.dataset import Dataset, Examples, Split
from twinrun.shared.errors import InputError
from twinrun.shared.model.description import Description, DropoutSite
from twinrun.shared.train import rng
from twinrun.shared.train.divisor import Divisor


class HostBatch(NamedTuple):
    """The arrays of one forward pass."""

    examples: Examples
    masks: list[np.ndarray]
    """Each site's mask or noise: a row a sample, in Keras's order. Empty turns dropout off."""


def evaluation_batch(
    config: Config, data: Dataset, split: Split, rows: np.ndarray, model: Description
) -> HostBatch:
    sites = model.evaluation_draws if config.dropout == "shared" else []
    noise = rng.evaluation_noise(config.seed, sites, rows)
    examples = data.take(split, rows, config.dtype)
    if examples.weights is None:  # A loss that is given weights in training expects them here too.
        ones = mapped(
            lambda w: np.ones((len(rows), *w.shape[1:]), config.dtype), data.train.weights
        )
        examples = examples._replace(weights=ones)
    return HostBatch(examples, noise)


@dataclass(frozen=True, kw_only=True)
class Batch:
    """One worker's part of a step. Its arrays are made on first use, unless a GPU makes them."""

    config: Config
    data: Dataset
    step: int
    rank: int
    samples: np.ndarray
    """Row numbers of the training set."""
    rows: range
    """The positions of `samples` in the global batch."""
    dropouts: list[DropoutSite]
    share: float
    """Its fraction of the global batch, which weights its penalties and BatchNorm statistics."""
    counts: np.ndarray | None = None
    """Each sample's fraction of the loss's divisor, unless that is the number of samples."""
    counted_sample: int = 0
    """A sample of the global batch that adds to the divisor."""
    global_size: int
    rate: float
    votes: tuple[bool, bool] = (False, False)
    """Whether this worker asks all to stop, and to save a checkpoint. Summed with the gradients."""

    @property
    def loss_share(self) -> float:
        """Its fraction of the loss's divisor, which weights its loss and that loss's gradients."""
        return self.share if self.counts is None else float(self.counts.sum())

    @cached_property
    def arrays(self) -> HostBatch:
        masks = [rng.keep_mask(self.config.seed, self.step, s, self.rows) for s in self.dropouts]
        return HostBatch(self.data.take(self.data.train, self._fed, self.config.dtype), masks)

    @property
    def _fed(self) -> np.ndarray:
        """A loss over nothing but ignored tokens is 0 / 0, which no weight of 0 could cancel."""
        empty = self.counts is not None and not self.counts.any()
        return np.full_like(self.samples, self.counted_sample) if empty else self.samples

    @property
    def indices(self) -> np.ndarray:
        """What a GPU makes the batch from: `samples`, then each dropout site's mask offsets."""
        seed = self.config.seed
        starts = (rng.mask_starts(seed, self.step, site.name, self.rows) for site in self.dropouts)
        return np.stack([self._fed, *starts])

    @property
    def native_seed(self) -> int:
        return rng.native_seed(self.config.seed, self.step, self.rank)

    def passes(self) -> list["Batch"]:
        """A batch for each backward pass."""
        count = self.config.train.backward_passes
        if count == 1 or not self.share:
            return [self]
        return [
            replace(
                self,
                samples=self.samples[part.start : part.stop],
                rows=self.rows[part.start : part.stop],
                share=len(part) / self.global_size,
                counts=None if self.counts is None else self.counts[part.start : part.stop],
            )
            for index in range(count)
            if (part := shard(len(self.rows), index, count))
        ]


def shard(size: int, rank: int, workers: int) -> range:
    """A worker's rows of a global batch. The first workers take any remainder."""
    each, remainder = divmod(size, workers)
    start = rank * each + min(rank, remainder)
    return range(start, start + each + (rank < remainder))


@dataclass(frozen=True)
class Plan:
    """A run's length, each step's batch and rate, and when it evaluates and saves."""

    config: Config
    train_samples: int

    @property
    def workers(self) -> int:
        """How many workers share a step. An asynchronous worker takes whole steps by itself."""
        return 1 if is_asynchronous(self.config.framework) else self.config.layout.workers

    @property
    def schedule_workers(self) -> int:
        """The worker count that scales the rate and the length. A resumed run keeps its first."""
        return self.config.train.schedule_workers or self.workers

    @property
    def global_batch(self) -> int:
        return self.config.train.batch_size * self.config.train.backward_passes * self.workers

    @property
    def splits_batches(self) -> bool:
        return self.workers * self.config.train.backward_passes > 1

    def samples_in(self, steps: int) -> int:
        """How many samples the first `steps` steps train on."""
        if self.config.train.steps_per_epoch is not None:
            return steps * self.global_batch
        epochs, rest = divmod(steps, self.steps_per_epoch)
        return epochs * self.train_samples + rest * self.global_batch

    @cached_property
    def steps_per_epoch(self) -> int:
        train = self.config.train
        if train.steps_per_epoch is None:
            return math.ceil(self.train_samples / self.global_batch)
        if train.workers_divide != "steps":
            return train.steps_per_epoch
        if train.steps_per_epoch < self.schedule_workers:
            raise InputError(
                f"train.steps_per_epoch={train.steps_per_epoch} leaves no step when divided among "
                f"{self.schedule_workers} workers. Raise it, or set train.workers_divide=nothing."
            )
        return train.steps_per_epoch // self.schedule_workers

    @property
    def full_steps(self) -> int:
        """The experiment's length, were it not cut short by `train.max_steps`."""
        train = self.config.train
        divisor = self.schedule_workers if train.workers_divide == "epochs" else 1
        return math.ceil(train.epochs / divisor) * self.steps_per_epoch

    @cached_property
    def steps(self) -> int:
        return min(self.full_steps, self.config.train.max_steps or self.full_steps)

    def ends_epoch(self, step: int) -> bool:
        return step % self.steps_per_epoch == 0

    def evaluates_at(self, step: int) -> bool:
        return self.ends_epoch(step) or step == self.steps

    def saves_at(self, step: int) -> bool:
        every = self.config.train.checkpoint_every or self.steps_per_epoch
        return step % every == 0 or step == self.steps

    def logs_weights_at(self, step: int) -> bool:
        every = self.config.train.log_weights_every
        return every is not None and step % every == 0

    def rate(self, step: int) -> float:
        optimizer = self.config.optimizer
        if not optimizer.scale_with_workers:
            return optimizer.lr
        warmup = optimizer.warmup_epochs
        warmed = min(step / self.steps_per_epoch, warmup) / warmup if warmup else 1
        return optimizer.lr * (warmed * (self.schedule_workers - 1) + 1)

    def rates(self, steps: int) -> np.ndarray:
        """The learning rates of the first `steps` steps, or of the warm-up if that is longer."""
        warmed = math.ceil(self.config.optimizer.warmup_epochs * self.steps_per_epoch) + 2
        return np.array([self.rate(step) for step in range(1, max(steps, warmed) + 1)])

    def samples(self, step: int) -> np.ndarray:
        """The global batch, as row numbers of the training set."""
        count = self.train_samples
        size = self.global_batch
        order = partial(rng.sample_order, self.config.seed, count)
        if self.config.train.steps_per_epoch is None:
            epoch, index = divmod(step - 1, self.steps_per_epoch)
            return order(epoch)[index * size : (index + 1) * size]
        start, end = (step - 1) * size, step * size
        data_passes = range(start // count, (end - 1) // count + 1)
        parts = [order(n)[max(start - n * count, 0) : end - n * count] for n in data_passes]
        return np.concatenate(parts)

    def batch(
        self,
        step: int,
        rank: int,
        data: Dataset,
        dropouts: list[DropoutSite],
        divisor: Divisor | None = None,
        samples: np.ndarray | None = None,
    ) -> Batch:
        """A worker's part of the step's global batch, or of `samples` in its place."""
        samples = self.samples(step) if samples is None else samples
        counts = divisor.counts(data.train, samples) if divisor else np.zeros(1)
        rows = shard(len(samples), rank, self.workers)
        share = len(rows) / len(samples)
        local = samples[rows.start : rows.stop]
        fractions = counts[rows.start : rows.stop] / counts.sum() if counts.any() else None
        if not rows:  # A short batch left this worker none. It joins the step with a share of 0.
            local = samples[[0, -1]]
            rows = range(2)
        return Batch(
            config=self.config,
            data=data,
            step=step,
            rank=rank,
            samples=local,
            rows=rows,
            dropouts=dropouts if self.config.dropout == "shared" else [],
            share=share,
            counts=fractions,
            counted_sample=int(samples[counts.argmax()]),
            global_size=len(samples),
            rate=self.rate(step),
        )
