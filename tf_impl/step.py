"""One worker's compiled training step: its passes, the allreduce, and the update."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_impl.graphs import compiled
from tf_impl.input_pipeline import DeviceFeed, HostFeed
from tf_impl.replica import KerasReplica
from twinrun.shared.config.schema import Config
from twinrun.shared.train.plan import Batch
from twinrun.shared.train.step import Intercept, PendingMetrics, StepMetrics

Allreduce = Callable[[list[tf.Tensor]], list[tf.Tensor]]
"""Sums each tensor over the workers."""
_WORTH_FUSING = 10**7
"""The update of so many weights is limited by memory. XLA makes one pass of its many."""


def combined(
    config: Config, allreduce: Allreduce, gradients: list[tf.Tensor], others: list[tf.Tensor]
) -> tuple[list[tf.Tensor], list[tf.Tensor], tf.Tensor]:
    """Both lists summed over the workers, and the seconds that it took."""
    with tf.control_dependencies(tf.nest.flatten(gradients, expand_composites=True)):
        began = tf.timestamp()
    with tf.control_dependencies([began]):
        if config.layout.compression == "none":
            sums = allreduce([*gradients, *others])
        else:  # A group's tensors are all of one type.
            sums = allreduce([tf.cast(each, tf.float16) for each in gradients]) + allreduce(others)
    with tf.control_dependencies(tf.nest.flatten(sums, expand_composites=True)):
        seconds = tf.timestamp() - began
    count = len(gradients)
    return [tf.cast(each, config.dtype) for each in sums[:count]], sums[count:], seconds


def seed_state(variable: keras.Variable, index: int, seed: tf.Tensor) -> tf.Tensor:
    return tf.cast(tf.stack([seed + index, tf.zeros_like(seed)]), variable.dtype)


def _with_xla(part: Callable[..., Any], wanted: bool) -> Callable[..., Any]:
    return compiled(part, jit_compile=True) if wanted else part


class Stepper:
    def __init__(self, replica: KerasReplica, allreduce: Allreduce | None) -> None:
        self._replica, self._allreduce, self._config = replica, allreduce, replica.spec.config
        sites = replica.description.dropouts
        self._feed = DeviceFeed(replica.spec, sites) if replica.data_on_device else HostFeed()
        # Horovod's ops cannot sit inside XLA, so the parts on either side are compiled apart.
        ours = replica.recipe.sources["optimizer"] == "config"
        large = ours and replica.description.values > _WORTH_FUSING
        self._add_pass = _with_xla(
            partial(replica.objective.accumulate, replica.updater), self._config.compile
        )
        self._apply = _with_xla(replica.updater.apply, self._config.compile or large)
        self._earlier_pass, self._combine = compiled(self._pass), compiled(self._last_pass)
        self._update = compiled(self._updated)
        self._whole = compiled(lambda *given: self._updated(*self._last_pass(*given), given[-1]))

    def step(self, batch: Batch, intercept: Intercept | None) -> PendingMetrics:
        given, input_seconds = self._up_to_last_pass(batch)
        if intercept is None:
            figures = self._whole(*given)
        else:
            gradients, sums = self._combine(*given)
            updater = self._replica.updater
            gradients = updater.native_gradients(intercept(updater.neutral_gradients(gradients)))
            figures = self._update(gradients, sums, given[-1])
        return lambda: StepMetrics(*[*figures.numpy().tolist(), input_seconds])

    def gradients(self, batch: Batch) -> tuple[list[tf.Tensor], StepMetrics]:
        """The step without its update."""
        gradients, sums = self._combine(*self._up_to_last_pass(batch)[0])
        loss, penalty, correct, *_ = sums.numpy().tolist()
        return gradients, StepMetrics(loss, penalty, correct, 0, 0, batch.rate)

    def _up_to_last_pass(self, batch: Batch) -> tuple[tuple[Any, ...], float]:
        scalars = np.array([batch.native_seed, batch.rate, *batch.votes, batch.share])
        so_far: list[tf.Tensor] = []
        sent, input_seconds = None, 0.0
        for part in batch.passes():
            if sent is not None:
                so_far = self._earlier_pass(sent, so_far, scalars)
            began, sent = time.perf_counter(), self._feed.send(part)
            input_seconds += time.perf_counter() - began
        return (sent, so_far, scalars), input_seconds

    def _pass(self, sent: Any, so_far: list[tf.Tensor], scalars: tf.Tensor) -> list[tf.Tensor]:
        for index, variable in enumerate([] if so_far else self._replica.seeds):
            variable.assign(seed_state(variable, index, scalars[0]))
        return list(self._add_pass(self._feed.receive(sent), so_far))

    def _last_pass(
        self, sent: Any, so_far: list[tf.Tensor], scalars: tf.Tensor
    ) -> tuple[list[tf.Tensor], tf.Tensor]:
        *gradients, sums = self._pass(sent, so_far, scalars)
        votes, share = tf.cast(scalars[2:4], sums.dtype), tf.cast(scalars[4], sums.dtype)
        sums, seconds = tf.concat([sums, votes], 0), tf.zeros((), tf.float64)
        if self._allreduce:
            statistics = self._replica.statistics
            others = [*(share * variable.value for variable in statistics), sums]
            gradients, others, seconds = combined(self._config, self._allreduce, gradients, others)
            *averages, sums = others
            for variable, average in zip(statistics, averages, strict=True):
                variable.assign(average)
        return gradients, tf.concat([tf.cast(sums, tf.float64), [seconds]], 0)

    def _updated(
        self, gradients: list[tf.Tensor], sums: tf.Tensor, scalars: tf.Tensor
    ) -> tf.Tensor:
        """Gives the fields of `StepMetrics`."""
        rate = self._replica.updater.take_rate(scalars[1])
        self._apply(gradients)
        return tf.concat([sums[:-1], [rate], sums[-1:]], 0)
