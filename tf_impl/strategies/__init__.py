"""TensorFlow's distribution strategies, one module each. mypy checks them against the protocols."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tf_impl.replica import KerasReplica
    from tf_impl.strategies import horovod, mirrored, parameter_server
    from twinrun.shared.distributed.group import Group
    from twinrun.shared.distributed.replica_threads import ThreadGroup
    from twinrun.shared.train.strategy import AsyncStrategy, Strategy

    _horovod: Strategy[Group, KerasReplica] = horovod
    _mirrored: Strategy[ThreadGroup, KerasReplica] = mirrored
    _parameter_server: AsyncStrategy = parameter_server
