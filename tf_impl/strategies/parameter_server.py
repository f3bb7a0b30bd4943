"""`framework=tf_ps`: asynchronous training on TensorFlow's own gRPC servers.

Keras 3 does not support `ParameterServerStrategy`. So every worker builds one and the same graph,
whose variables and optimizer lie on the servers, and runs it in a session of its own.
"""

import time
from dataclasses import fields
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_impl import compat
from tf_impl.inspect.catalog import Weights
from tf_impl.replica import KerasReplica
from tf_impl.step import TrainStep
from tf_impl.strategies import process
from tf_impl.updater import Updater, assignments, state_of, to_neutral
from twinrun.shared.distributed.job import Job
from twinrun.shared.model.description import STATISTICS, Tensors
from twinrun.shared.model.state import TrainingState
from twinrun.shared.train.asynchronous import TALLIES, LoggedUpdate, Tally, shards
from twinrun.shared.train.plan import Batch
from twinrun.shared.train.replica import ReplicaSpec
from twinrun.shared.train.step import StepMetrics

v1 = tf.compat.v1
_SERVER = "/job:ps/task:{}/CPU:0"
_COUNTER_LIMIT = 2**62  # `count_up_to` increments atomically, and needs a limit.


def _start_task(job: Job, rank: int) -> tuple[tf.distribute.Server, Any]:
    workers = job.config.layout.workers
    addresses = [f"{place.address}:{place.port}" for place in job.places]
    name, index = ("worker", rank) if rank < workers else ("ps", rank - workers)
    # A task that knew of other workers would wait for them, and fail with them.
    options = v1.ConfigProto(
        device_filters=[*(["/job:ps"] if name == "worker" else []), f"/job:{name}/task:{index}"],
        device_count={"GPU": 0},
        log_device_placement=job.config.layout.log_placement,
    )
    cluster = {"worker": addresses[:workers], "ps": addresses[workers:]}
    return tf.distribute.Server(cluster, name, index, config=options), options


def _shutdown_queue(server: int) -> tf.queue.FIFOQueue:
    with tf.device(_SERVER.format(server)):
        return tf.queue.FIFOQueue(1, tf.int32, (), shared_name="end")


def serve(job: Job, rank: int, spec: ReplicaSpec) -> None:
    server, options = _start_task(job, rank)
    with tf.Graph().as_default(), v1.Session(server.target, config=options) as session:
        session.run(_shutdown_queue(rank - job.config.layout.workers).dequeue())
    time.sleep(1)  # Lets the reply to the chief's enqueue go out.


class TensorFlowServers:
    """A worker's session with the parameter servers. It implements `Servers`."""

    transport = "grpc"

    def __init__(self, job: Job, rank: int, replica: KerasReplica) -> None:
        self._replica = replica
        self._train_step = TrainStep(replica, None)
        self._server, options = _start_task(job, rank)
        sharded = shards(replica.description, job.config.layout.servers)
        self._session = v1.Session(self._server.target, tf.Graph(), options)
        self._weights: Weights = {}
        self._updaters: list[Updater] = []
        with self._session.graph.as_default():
            for server, names in enumerate(sharded):
                with tf.device(_SERVER.format(server)):
                    self._build_shard(names, f"tf/server {server}")
            with tf.device(_SERVER.format(0)):
                self._build_counts()
                self._build_pull_and_push()
            self._shutdown = [_shutdown_queue(server).enqueue(1) for server in range(len(sharded))]
        self._ready = False

    def compute_gradients(self, batch: Batch) -> tuple[Tensors, StepMetrics]:
        gradients, metrics = self._train_step.gradients(batch)
        weights = self._replica.weights() if self._replica.statistics else {}
        statistics = {name: weights[name] for name in weights if name.endswith(STATISTICS)}
        return self._replica.updater.neutral_gradients(gradients).dense | statistics, metrics

    def initialize(self, state: TrainingState) -> None:
        with self._session.graph.as_default():
            initializers = [v.initializer for v in v1.global_variables() if v is not self._opened]
        self._session.run(initializers)
        values = [(variable.value, value) for variable, value in assignments(self._updaters, state)]
        values += [(v.value, state.weights[name]) for name, (v, _) in self._weights.items()]
        values += [(self._step, state.step), (self._tickets, state.step)]
        for variable, value in values:
            assign = variable.initializer
            self._session.run(assign, {assign.inputs[1]: np.reshape(value, variable.shape)})
        self._session.run(self._opened.initializer)  # The other workers wait for this.

    def tally(self, name: Tally, add: int = 0) -> int:
        while not self._ready and not self._session.run(self._is_opened):
            time.sleep(0.05)
        self._ready = True
        return int(self._session.run(self._tallies[name], {self._addend: add}))

    def ticket(self) -> int | None:
        ticket, stopped = self._take_ticket()
        return None if stopped else int(ticket) + 1

    def pull(self) -> tuple[int, Tensors]:
        step, *values = self._pull()
        return int(step), to_neutral(self._weights, lambda _: values)

    def push(self, changes: Tensors, update: list[float]) -> None:
        values = (changes[name].reshape(self._weights[name][0].shape) for name in self._changes)
        self._push(np.array(update), *values)

    def updates(self) -> list[list[float]]:
        return list(self._take_updates().tolist())

    def state(self, step: int) -> TrainingState:
        run = self._session.run
        state = state_of(self._updaters, step, lambda variables: run([v.value for v in variables]))
        state.weights.update(self.pull()[1])
        return state

    def close(self) -> None:
        self._session.run(self._shutdown)

    def _build_shard(self, names: list[str], prefix: str) -> None:
        """Creates one server's copies of the named weights, and an optimizer for them."""
        for name in names:
            v, shape = self._replica.updater.weights[name]
            copy = keras.Variable("zeros", v.shape, v.dtype, v.trainable, name=v.name)
            copy.constraint = v.constraint
            self._weights[name] = copy, shape
        weights = {name: self._weights[name] for name in names}
        if trained := [variable for variable, _ in weights.values() if variable.trainable]:
            optimizer = self._replica.recipe_builder.another_optimizer()
            optimizer.build(trained)
            follows_plan = self._replica.recipe.follows_plan
            self._updaters.append(Updater(optimizer, weights, follows_plan, prefix))

    def _build_counts(self) -> None:
        self._step, self._tickets, self._opened = (tf.Variable(np.int64(0)) for _ in range(3))
        self._is_opened = self._opened.is_initialized()
        self._addend = v1.placeholder(tf.int64, ())
        counts = {name: tf.Variable(np.int64(0)) for name in TALLIES}
        self._tallies = {n: tf.identity(v.assign_add(self._addend)) for n, v in counts.items()}
        ticket = self._tickets.count_up_to(_COUNTER_LIMIT)
        self._take_ticket = self._session.make_callable([ticket, counts["stopped"].read_value()])

    def _build_pull_and_push(self) -> None:
        names = [field.name for field in fields(LoggedUpdate)]
        update = v1.placeholder(tf.float64, [len(names)])
        record = dict(zip(names, tf.unstack(update), strict=True))
        self._changes = {}
        done = []
        for name, (variable, _) in self._weights.items():
            if variable.trainable or name.endswith(STATISTICS):
                with tf.device(variable.value.device):
                    self._changes[name] = change = v1.placeholder(variable.dtype, variable.shape)
                    done += [] if variable.trainable else [variable.value.assign(change)]
        planned = record["rate"]
        for updater in self._updaters:
            with tf.device(compat.step_counter(updater.optimizer).value.device):
                gradients = [self._changes[name] for name in updater.trained]
                record["rate"] = compat.compiled(_update)(updater, gradients, planned)
                done.append(record["rate"])
        with tf.control_dependencies(done):
            step = self._step.count_up_to(_COUNTER_LIMIT)
        record["staleness"] = tf.cast(step, tf.float64) - record["staleness"]
        queue = tf.queue.FIFOQueue(-1, tf.float64, [update.shape], shared_name="updates")
        call = self._session.make_callable
        enqueue = queue.enqueue(tf.stack([*record.values()]))
        self._push = call(enqueue, [update, *self._changes.values()])
        self._take_updates = call(queue.dequeue_many(queue.size()))
        read_at = self._step.read_value()
        with tf.control_dependencies([read_at]):
            self._pull = call([read_at, *(v.value.read_value() for v, _ in self._weights.values())])


def _update(updater: Updater, gradients: list[tf.Tensor], planned: tf.Tensor) -> tf.Tensor:
    rate = updater.set_rate_if_planned(planned)
    updater.apply(gradients)
    return tf.identity(rate)


def connect(job: Job, rank: int, spec: ReplicaSpec) -> tuple[KerasReplica, TensorFlowServers]:
    process.configure(job, rank)
    replica = KerasReplica(spec)
    return replica, TensorFlowServers(job, rank, replica)
