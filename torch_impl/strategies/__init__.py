"""The ways in which PyTorch workers train one model, a file for each."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:  # mypy holds each module to its protocol.
    from torch_impl.replica import TorchReplica
    from torch_impl.strategies import ddp, horovod, lightning, parameter_server
    from twinrun.shared.distributed.group import Group
    from twinrun.shared.parity.observer import HasGradientHooks, Restartable
    from twinrun.shared.train.strategy import AsyncStrategy, Strategy

    _SYNCHRONOUS: list[Strategy[Group, TorchReplica]] = [ddp, horovod, lightning]
    _ASYNCHRONOUS: AsyncStrategy = parameter_server

    def _capabilities(replica: TorchReplica) -> tuple[Restartable, HasGradientHooks]:
        return replica, replica.observer
