"""Watches a Keras model being built: which weights are loaded, and which dtypes it asks for."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import keras
import numpy as np

from shared.config.schema import Config

_HALF = ("float16", "bfloat16")


class Construction:
    def __init__(self, config: Config) -> None:
        self._dtype = config.dtype
        self._policy = "mixed_bfloat16" if config.precision == "bfloat16" else config.dtype
        self._assigned: dict[int, keras.Variable] = {}
        self._initializers: dict[int, tuple[keras.Variable, Any]] = {}
        self.low_precision: set[str] = set()

    @contextmanager
    def watched(self) -> Iterator[None]:
        """Layers get the config's precision, whatever half precision they ask for."""
        policies = sys.modules["keras.src.dtype_policies"]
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
        return np.array_equal(*(initializer(variable.shape, dtype=variable.dtype) for _ in "ab"))

    def _widening(self, get: Callable[[Any], Any]) -> Callable[[Any], Any]:
        def widened(identifier: Any) -> Any:
            policy = get(identifier)
            if self._policy != self._dtype:
                return policy
            if policy.variable_dtype in _HALF:
                self.low_precision.add(f"{policy.variable_dtype} weights")
            elif policy.compute_dtype in _HALF:
                self.low_precision.add(f"mixed {policy.compute_dtype}")
            elif not (self.low_precision and policy.name == "float32"):  # A mixed model's head.
                return policy
            return get(self._dtype)

        return widened

    def _noting_values(self, assign: Callable[..., Any]) -> Callable[..., Any]:
        def noted(variable: keras.Variable, value: Any) -> Any:
            self._assigned[id(variable)] = variable
            return assign(variable, value)

        return noted

    def _noting_weights(self, add_weight: Callable[..., Any]) -> Callable[..., Any]:
        def noted(*arguments: Any, **keywords: Any) -> keras.Variable:
            variable = add_weight(*arguments, **keywords)
            self._initializers[id(variable)] = variable, keywords.get("initializer")
            return variable

        return noted
