"""Monitors a Keras model being built: which weights are loaded, and which dtypes it asks for."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial, partialmethod
from typing import Any
from unittest.mock import patch

import keras
import numpy as np

from tf_impl import compat
from twinrun.shared.config.schema import Config
from twinrun.shared.model.factories import users_line

_HALF = ("float16", "bfloat16")


class BuildMonitor:
    """While active, gives layers the config's precision and records how weights are made."""

    def __init__(self, config: Config) -> None:
        self._dtype = config.dtype
        self._policy = "mixed_bfloat16" if config.precision == "bfloat16" else config.dtype
        # The keys are `id`s. The values hold the objects, so that no id is reused.
        self._assigned: dict[int, compat.Variable] = {}
        self._widened_policies: dict[int, Any] = {}
        self._created: dict[int, tuple[compat.Variable, dict[str, Any], tuple[str, str]]] = {}
        # By layer and variable name, since a saved model is built again from its widened config.
        self._half_names: set[tuple[str, str]] = set()
        self.low_precision: set[str] = set()
        self.is_training = False
        """A script has begun to train, so that what it assigns is not loaded."""
        self.lines: dict[int, str] = {}
        """By `id`, where the user's code put each layer or operation into a functional model."""

    @contextmanager
    def active(self) -> Iterator[None]:
        def assign(variable: Any, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            if not self.is_training:
                self._assigned[id(variable)] = variable
            return original(variable, *args, **kwargs)

        def add_weight(layer: Any, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            variable = original(layer, *args, **kwargs)
            name = layer.name, compat.role_of(variable)
            self._created[id(variable)] = (
                variable,
                dict(zip(compat.WEIGHT_PARAMETERS, args, strict=False)) | kwargs,
                name,
            )
            if id(layer.dtype_policy) in self._widened_policies:
                self._half_names.add(name)
            return variable

        def new_node(node: Any, original: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
            original(node, *args, **kwargs)
            self.lines.setdefault(id(compat.called_by(node)), users_line())

        policies = compat.dtype_policies
        keras.backend.set_floatx(self._dtype)
        keras.mixed_precision.set_global_policy(self._policy)
        widened = partial(self._widened_policy, getattr(policies, compat.POLICY_GETTER))
        wrappers = [
            *((owner, name, assign) for owner, name in compat.ASSIGNERS),
            (keras.layers.Layer, "add_weight", add_weight),
            (compat.Node, "__init__", new_node),
        ]
        with ExitStack() as stack:
            stack.enter_context(patch.object(policies, compat.POLICY_GETTER, widened))
            for owner, name, wrapper in wrappers:
                method = partialmethod(wrapper, getattr(owner, name))
                stack.enter_context(patch.object(owner, name, method))
            yield
        keras.mixed_precision.set_global_policy(self._policy)

    def arguments_of(self, variable: compat.Variable) -> dict[str, Any]:
        """What `add_weight` was given for it."""
        return self._created[id(variable)][1] if id(variable) in self._created else {}

    def was_assigned(self, variable: compat.Variable) -> bool:
        return id(variable) in self._assigned

    def was_loaded(self, variable: compat.Variable) -> bool:
        """Whether the value was assigned, or comes from a user's deterministic initializer."""
        initializer = self.arguments_of(variable).get("initializer")
        if self.was_assigned(variable) or isinstance(initializer, keras.initializers.Constant):
            return True
        if not callable(initializer) or hasattr(initializer, "seed"):
            return False
        if compat.is_builtin(initializer):
            return False
        draw = partial(initializer, variable.shape, dtype=variable.dtype)
        return np.array_equal(draw(), draw())

    def was_half(self, variable: compat.Variable) -> bool:
        return id(variable) in self._created and self._created[id(variable)][2] in self._half_names

    def _widened_policy(self, get: Callable[[Any], Any], identifier: Any) -> Any:
        policy = get(identifier)
        if self._policy != self._dtype:  # The config itself asks for mixed precision.
            return policy
        if policy.variable_dtype in _HALF:
            self.low_precision.add(f"{policy.variable_dtype} weights")
        elif policy.compute_dtype in _HALF:
            self.low_precision.add(f"mixed {policy.compute_dtype}")
        else:  # A mixed model's last layer is usually float32.
            return get(self._dtype) if self.low_precision and policy.name == "float32" else policy
        wide = get(self._dtype)
        self._widened_policies[id(wide)] = wide
        return wide
