"""`framework=tf_mirrored`: `MirroredStrategy`, with a custom step over a distributed dataset."""

import copy
import time
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_impl import compat
from tf_impl.compat import compiled
from tf_impl.input_pipeline import DeviceBatch, from_host
from tf_impl.replica import KerasReplica
from tf_impl.step import seed_state, timed_allreduce, with_xla
from tf_impl.strategies import process
from twinrun.shared.distributed.job import Job
from twinrun.shared.distributed.replica_threads import ReplicaThreads, ThreadGroup
from twinrun.shared.errors import InputError
from twinrun.shared.train.plan import Batch
from twinrun.shared.train.replica import ReplicaSpec
from twinrun.shared.train.step import Intercept, PendingMetrics, StepLoop, StepMetrics, take_steps

Element = tuple[tuple[DeviceBatch, ...], tf.Tensor]
"""A replica's passes in one step, and its seed."""


class Devices:
    """The strategy over a job's devices. With too few of them, it splits one into logical ones."""

    def __init__(self, job: Job) -> None:
        layout = job.config.layout
        kind = "GPU" if job.on_gpu else "CPU"
        devices = tf.config.list_physical_devices(kind)
        split = len(devices) < layout.workers
        if split:
            limit = {"memory_limit": layout.gpu_memory_mb} if job.on_gpu else {}
            parts = [tf.config.LogicalDeviceConfiguration(**limit)] * layout.workers
            tf.config.set_logical_device_configuration(devices[0], parts)
        nccl = job.on_gpu and not split
        self.transport = "mirrored-nccl" if nccl else "mirrored-copies"
        self.strategy = tf.distribute.MirroredStrategy(
            [device.name for device in tf.config.list_logical_devices(kind)],
            tf.distribute.NcclAllReduce() if nccl else tf.distribute.ReductionToOneDevice(),
        )

    def sum(self, values: list[float]) -> float:
        per_replica = self.strategy.experimental_distribute_values_from_function(
            lambda context: tf.constant(values[context.replica_id_in_sync_group])
        )
        sums = compiled(lambda: self.strategy.run(_allreduce, ([per_replica],)))()
        return float(self.strategy.experimental_local_results(sums[0])[0])


def _allreduce(tensors: list[tf.Tensor]) -> list[tf.Tensor]:
    return list(tf.distribute.get_replica_context().all_reduce(tf.distribute.ReduceOp.SUM, tensors))


class _MirroredStepper:
    """Steps all the replicas at once."""

    def __init__(self, replica: KerasReplica, loops: list[StepLoop]) -> None:
        self._replica = replica
        self._config = replica.spec.config
        self._strategy = replica.model.distribute_strategy
        if compat.unwrapped(replica.updater.optimizer).gradient_accumulation_steps:
            raise InputError(
                "Keras's gradient_accumulation_steps does not run under MirroredStrategy. "
                "Use framework=tf, or train.backward_passes in its place."
            )
        # The gradients are summed here, and the optimizer would sum them a second time.
        compat.disable_gradient_allreduce(compat.unwrapped(replica.updater.optimizer))
        dataset = self._strategy.distribute_datasets_from_function(lambda _: self._dataset(loops))
        self.elements = iter(dataset)
        self._run_passes = with_xla(self._passes, replica.execution.mode == "xla")
        self.run_gradients = compiled(self._gradients)
        self.run_update = compiled(self._update)
        self.run_both = compiled(lambda batch, *rest: self._update(*self._gradients(batch), *rest))

    def _dataset(self, loops: list[StepLoop]) -> tf.data.Dataset:
        """Interleaves the replicas' batches, since the strategy hands elements out in turn."""

        def elements() -> Iterator[Element]:
            for batch in (loop.batch(step) for step in loops[0].steps for loop in loops):
                passes = batch.passes()
                missing = self._config.train.backward_passes - len(passes)
                padding = [replace(passes[0], share=0.0, counts=None)] * missing
                yield tuple(map(from_host, passes + padding)), np.array(batch.native_seed)

        def signature(value: np.ndarray) -> tf.TensorSpec:
            return tf.TensorSpec((None, *value.shape[1:]) if value.ndim else (), value.dtype)

        specs = tf.nest.map_structure(signature, next(elements()))
        return tf.data.Dataset.from_generator(elements, output_signature=specs).prefetch(len(loops))

    def _passes(self, element: Element) -> tuple[list[tf.Tensor], dict[int, tf.Tensor]]:
        """Returns what one replica's passes add up to, and its non-trainable state. Assigning
        that state here would make the strategy average it without regard to sample counts."""
        passes, seed = element
        replica = self._replica
        variables = replica.model.non_trainable_variables
        state = {id(variable): tf.identity(variable.value) for variable in variables}
        state |= {id(v): seed_state(v, index, seed) for index, v in enumerate(replica.seeds)}
        trained = {id(variable): variable.value for variable in replica.model.trainable_variables}
        accumulated: list[tf.Tensor] = []
        for batch in passes:
            mapping = [(variable, state[id(variable)]) for variable in variables]
            scope = keras.StatelessScope(mapping, collect_losses=True)
            scope.state_mapping |= trained
            with tf.control_dependencies(accumulated), scope:
                accumulated = replica.objective.accumulate(batch, accumulated)
            state = {k: tf.where(batch.share > 0, scope.state_mapping[k], state[k]) for k in state}
        return accumulated, state

    def _gradients(self, element: Any) -> tuple[list[tf.Tensor], tf.Tensor]:
        """Returns the reduced gradients, and `[loss, penalty, correct, seconds]`."""
        averaged = [id(variable) for variable in self._replica.statistics]

        def on_replica(element: Element) -> tuple[Any, ...]:
            (*gradients, sums), state = self._run_passes(element)
            share = tf.cast(tf.add_n([batch.share for batch in element[0]]), sums.dtype)
            others = [*(share * state[key] for key in averaged), sums]
            reduced, others, seconds = timed_allreduce(self._config, _allreduce, gradients, others)
            state.update(zip(averaged, others[:-1], strict=True))
            return reduced, state, tf.concat([tf.cast(others[-1], tf.float64), [seconds]], 0)

        gradients, state, sums = self._strategy.run(on_replica, (element,))
        for variable in self._replica.model.non_trainable_variables:
            variable.assign(self.first(state[id(variable)]))
        return gradients, self.first(sums)

    def _update(self, gradients: list[Any], sums: tf.Tensor, scalars: tf.Tensor) -> tf.Tensor:
        """Returns the fields of `StepMetrics`. `scalars` is `[*votes, rate]`."""
        rate = self._replica.updater.set_rate_if_planned(scalars[2])
        self._strategy.run(self._replica.updater.apply, (gradients,))
        return tf.concat([sums[:-1], scalars[:2], [rate], sums[-1:]], 0)

    def first(self, values: Any) -> tf.Tensor:
        return self._strategy.experimental_local_results(values)[0]


def join(job: Job, rank: int) -> ReplicaThreads:
    process.configure(job, rank, replicas=job.config.layout.workers)
    devices = Devices(job)
    return ReplicaThreads(devices.strategy.num_replicas_in_sync, devices.transport, devices)


def build(spec: ReplicaSpec, group: ThreadGroup) -> KerasReplica:
    """Builds the model once. Each thread gets a view that reads its own device's variables."""

    def in_scope() -> KerasReplica:
        with group.devices.strategy.scope():
            return KerasReplica(spec)

    view = copy.copy(group.once(in_scope))
    view.data_on_device = False
    view.observer = copy.copy(view.observer)
    view.observer.device_index = group.rank
    return view


def fit(replica: KerasReplica, group: ThreadGroup, loop: StepLoop) -> None:
    loops = group.gather(loop)
    stepper = group.once(lambda: _MirroredStepper(replica, loops))

    def step(batch: Batch, intercept: Intercept | None) -> PendingMetrics:
        scalars = np.array([*np.sum(group.gather(batch.votes), axis=0), batch.rate], np.float64)
        began = time.perf_counter()
        element = stepper.elements.get_next() if group.rank == 0 else None
        input_seconds = time.perf_counter() - began
        if intercept is None:
            values, waited = group.once(lambda: (stepper.run_both(element, scalars), input_seconds))
        else:
            gradients, sums = group.once(lambda: stepper.run_gradients(element))
            neutral = replica.updater.neutral_gradients(list(map(stepper.first, gradients)))
            chosen = replica.updater.native_gradients(intercept(neutral))
            values, waited = group.once(lambda: (stepper.run_update(chosen, sums, scalars), 0.0))
        return lambda: StepMetrics(*[*values.numpy().tolist(), waited])

    take_steps(loop, step)
