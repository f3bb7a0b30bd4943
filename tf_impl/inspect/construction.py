"""Watches a Keras model being built: which weights are loaded, and which dtypes it asks for."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import keras
import numpy as np

from tf_impl import compat
from twinrun.shared.config.schema import Config

_HALF = ("float16", "bfloat16")


class BuildMonitor:
    def __init__(self, config: Config) -> None:
        self._dtype = config.dtype
        self._policy = "mixed_bfloat16" if config.precision == "bfloat16" else config.dtype
        self._assigned: dict[int, keras.Variable] = {}
        self._initializers: dict[int, tuple[keras.Variable, Any]] = {}
        self._widened: dict[int, Any] = {}
        # By name, since a saved model is built a second time, from its widened config.
        self._names: dict[int, tuple[str, str]] = {}
        self._half_names: set[tuple[str, str]] = set()
        self.low_precision: set[str] = set()

    @contextmanager
    def active(self) -> Iterator[None]:
        """Layers get the config's precision, whatever half precision they ask for."""
        policies = compat.dtype_policies
        keras.config.set_floatx(self._dtype)
        keras.config.set_dtype_policy(self._policy)
        with (
            patch.object(policies, "get", self._widening(policies.get)),
            patch.object(keras.Variable, "assign", self._noting_values(keras.Variable.assign)),
            patch.object(keras.Layer, "add_weight", self._noting_weights(keras.Layer.add_weight)),
        ):
            yield
        keras.config.set_dtype_policy(self._policy)

    def was_loaded(self, variable: keras.Variable) -> bool:
        if id(variable) in self._assigned:
            return True
        _, initializer = self._initializers.get(id(variable), (variable, None))
        if isinstance(initializer, keras.initializers.Constant):
            return True
        if not callable(initializer) or hasattr(initializer, "seed"):
            return False
        if initializer.__module__.startswith("keras."):
            return False
        return np.array_equal(*(initializer(variable.shape, dtype=variable.dtype) for _ in "ab"))

    def was_half(self, variable: keras.Variable) -> bool:
        return self._names.get(id(variable)) in self._half_names

    def _widening(self, get: Callable[[Any], Any]) -> Callable[[Any], Any]:
        def widened(identifier: Any) -> Any:
            policy = get(identifier)
            if self._policy != self._dtype:
                return policy
            if policy.variable_dtype in _HALF:
                self.low_precision.add(f"{policy.variable_dtype} weights")
            elif policy.compute_dtype in _HALF:
                self.low_precision.add(f"mixed {policy.compute_dtype}")
            else:  # A mixed model's head is float32.
                return (
                    get(self._dtype) if self.low_precision and policy.name == "float32" else policy
                )
            wide = get(self._dtype)
            self._widened[id(wide)] = wide
            return wide

        return widened

    def _noting_values(self, assign: Callable[..., Any]) -> Callable[..., Any]:
        def noted(variable: keras.Variable, value: Any) -> Any:
            self._assigned[id(variable)] = variable
            return assign(variable, value)

        return noted

    def _noting_weights(self, add_weight: Callable[..., Any]) -> Callable[..., Any]:
        def noted(layer: keras.Layer, *arguments: Any, **keywords: Any) -> keras.Variable:
            variable = add_weight(layer, *arguments, **keywords)
            self._names[id(variable)] = layer.name, variable.name
            if id(layer.dtype_policy) in self._widened:
                self._half_names.add((layer.name, variable.name))
            self._initializers[id(variable)] = variable, keywords.get("initializer")
            return variable

        return noted
