"""`framework=torch`: a plain step, with the gradients summed by Horovod."""

import torch
from torch import Tensor

from torch_impl.capture.step import captured_if_asked
from torch_impl.compat import foreach
from torch_impl.gradients import gathered, gradient_of
from torch_impl.optimizers import flat_view
from torch_impl.replica import TorchReplica
from torch_impl.step import TrainStep
from torch_impl.strategies import process
from twinrun.shared.distributed.group import Group, HorovodGroup, SingleWorker
from twinrun.shared.distributed.job import Job
from twinrun.shared.train.replica import ReplicaSpec
from twinrun.shared.train.step import StepLoop, take_steps


class TorchHorovodGroup(HorovodGroup):
    """A process group on `horovod.torch`."""

    def allreduce(self, tensors: list[Tensor], name: str) -> None:
        sent = [tensor.cpu() for tensor in tensors] if self.through_host else tensors
        self.hvd.grouped_allreduce_(sent, name=name, op=self.hvd.Sum)
        if self.through_host:
            foreach.copy_(tensors, sent)

    def sum(self, value: float) -> float:
        device = "cuda" if torch.cuda.is_available() else "cpu"
        self.allreduce([total := torch.tensor([value], device=device)], "sum")
        return total.item()


class HorovodStep(TrainStep):
    """Sums the gradients in one grouped allreduce after the backward pass."""

    def __init__(self, replica: TorchReplica, group: TorchHorovodGroup) -> None:
        super().__init__(replica)
        self._group = group

    def last_backward(self, total: Tensor, extras: Tensor) -> None:
        self.backward(total)
        for parameter in self.replica.parameters:
            gradient_of(parameter)  # Zeros for a weight that only other workers may reach.

    def allreduce(self, extras: Tensor) -> None:
        self.wait_began = self.now()
        gradients = []
        for parameter in self.replica.parameters:
            if (gradient := gradient_of(parameter)).is_sparse:
                parameter.grad = gathered(gradient, self._group.gather)
            else:
                gradients.append(flat_view(gradient))
        sent = [each.half() for each in gradients] if self.compresses else gradients
        self._group.allreduce([*sent, extras], "step")
        if self.compresses:
            foreach.copy_(gradients, sent)


def join(job: Job, rank: int) -> Group:
    process.configure(job, rank)
    if job.config.layout.workers == 1:
        return SingleWorker()
    import horovod.torch as hvd

    return TorchHorovodGroup(hvd, job)


def build(spec: ReplicaSpec, group: Group) -> TorchReplica:
    return TorchReplica(spec)


def fit(replica: TorchReplica, group: Group, loop: StepLoop) -> None:
    if isinstance(group, TorchHorovodGroup):
        step: TrainStep = HorovodStep(replica, group)
    else:
        step = TrainStep(replica)
    take_steps(loop, captured_if_asked(step))
