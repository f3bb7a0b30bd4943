"""What a strategy is. Each is a module in `tf_impl/strategies` or `torch_impl/strategies`."""

from typing import Protocol, TypeVar

from twinrun.shared.distributed.group import Group
from twinrun.shared.distributed.job import Job
from twinrun.shared.distributed.replica_threads import ReplicaThreads
from twinrun.shared.parity.observer import Checkable
from twinrun.shared.train.asynchronous import Servers
from twinrun.shared.train.replica import Exportable, ReplicaSpec, Trainable
from twinrun.shared.train.step import StepLoop


class Replica(Trainable, Checkable, Exportable, Protocol):
    """One worker's model, loss and optimizer."""


ReplicaT = TypeVar("ReplicaT", bound=Replica)
GroupT = TypeVar("GroupT", bound=Group)


class Strategy(Protocol[GroupT, ReplicaT]):
    """Synchronous data parallelism: every worker takes every step with the combined gradients."""

    def join(self, job: Job, rank: int) -> GroupT | ReplicaThreads:
        """Configures the framework and joins the job's process group."""

    def build(self, spec: ReplicaSpec, group: GroupT) -> ReplicaT:
        """Builds this worker's replica."""

    def fit(self, replica: ReplicaT, group: GroupT, loop: StepLoop) -> None:
        """Takes the loop's steps, combining the workers' gradients by sample count."""


class AsyncStrategy(Protocol):
    """Asynchronous training: parameter servers hold the weights and apply the gradients."""

    def serve(self, job: Job, rank: int, spec: ReplicaSpec) -> None:
        """Runs a parameter server until the workers are done."""

    def connect(self, job: Job, rank: int, spec: ReplicaSpec) -> tuple[Replica, Servers]:
        """Builds a worker's replica and connects it to the servers."""
