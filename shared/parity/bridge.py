"""Presents a replica as an `Observer`."""

from typing import Any

from twinrun.shared.model.optimizer import OptimizerSettings


class Bridge:
    def __init__(self, replica: Any) -> None:
        self._replica = replica
        self.alternatives = replica.alternatives
        self.hooked = replica.hooked

    def __getattr__(self, name: str) -> Any:
        return getattr(self._replica, name)

    def optimizer_settings(self) -> dict[str, OptimizerSettings]:
        names = ("kind", "style", "lr", "decoupled")
        return {
            tensor: OptimizerSettings(**{name: each.pop(name) for name in names}, options=each)
            for tensor, each in self._replica.optimizer_settings(1).items()
        }
