"""The hooks on Keras and TensorFlow under which a script runs."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial, partialmethod
from typing import Any
from unittest.mock import patch

import keras
import numpy as np
import tensorflow as tf

from tf_impl import compat
from tf_impl.inspect.construction import BuildMonitor
from tf_impl.script import saving
from tf_impl.script.fit import FitHooks
from tf_impl.script.gradient_tape import TapeHooks
from tf_impl.script.training import Training
from twinrun.shared.script.monitor import Monitor
from twinrun.shared.script.overlay.redirection import Overlay


class KerasWatcher:
    """Runs every `tf.function` eagerly, so that each call and gradient has values to report."""

    def __init__(self, monitor: Monitor, build: BuildMonitor) -> None:
        monitor.log.keras_major = compat.MAJOR
        self.monitor = monitor
        self.training: Training | None = None
        self.tape_hooks = TapeHooks(self)
        self._fit_hooks = FitHooks(self)
        self._build = build
        self._is_inside = False
        self._before_training: dict[int, list[tuple[Any, np.ndarray]]] = {}

    @contextmanager
    def active(self, overlay: Overlay) -> Iterator[None]:
        saving.redirect(overlay)
        optimizers = keras.optimizers
        hooks: list[tuple[Any, str, Callable[..., Any]]] = [
            (keras.Model, "__call__", self._on_call),
            (tf.GradientTape, "gradient", self._on_gradient),
        ]
        if compat.MAJOR == 3:
            hooks.append((optimizers.Optimizer, "apply", self._on_apply))
        else:
            kinds = optimizers.Optimizer, optimizers.legacy.Optimizer
            hooks += [(kind, "apply_gradients", self._on_apply_gradients) for kind in kinds]
        with ExitStack() as stack:
            stack.enter_context(self._build.active())
            stack.callback(tf.config.run_functions_eagerly, False)
            tf.config.run_functions_eagerly(True)
            stack.enter_context(patch.object(tf.config, "run_functions_eagerly", lambda _: None))
            for owner, name, hook in hooks:
                method = partialmethod(partial(hook), getattr(owner, name))
                stack.enter_context(patch.object(owner, name, method))
            self._fit_hooks.install(stack)
            yield
        if horovod := sys.modules.get("horovod.tensorflow"):  # Rank 0 goes on alone.
            vars(horovod)["DistributedGradientTape"] = lambda tape, *args, **kwargs: tape

    def finish(self) -> np.ndarray:
        self.tape_hooks.end_call(interrupted=not self.monitor.log.ended)
        log = self.monitor.log
        if self._fit_hooks.calls == 1 and not (self._fit_hooks.is_fitting or log.ended):
            log.ended = True
            log.not_looked_at.append("the end of the Keras script, after its fit")
        if not (self.training and self.training.optimizer and self.monitor.log.updates):
            return np.empty((0, 0))
        with self.inside():
            return self.training.rates()

    @contextmanager
    def inside(self) -> Iterator[None]:
        """What runs here is a part of a call that has been seen, or twinrun's own."""
        before, self._is_inside = self._is_inside, True
        try:
            yield
        finally:
            self._is_inside = before

    def before_first_call(self, model: keras.Model, inputs: Any) -> None:
        """Builds a model that may be about to train, and saves what a call can change."""
        if not self.training:
            if not model.weights:
                model(inputs, training=False)
            statistics = model.non_trainable_weights
            self._before_training[id(model)] = [(each, each.numpy()) for each in statistics]

    def begin(self, model: keras.Model, inputs: Any) -> Training:
        if not self.training:
            if id(model) not in self._before_training:
                self.before_first_call(model, inputs)
            self._build.is_training = True
            for variable, value in self._before_training[id(model)]:
                variable.assign(value)
            self.training = Training(self.monitor, model)
        elif model is not self.training.model:
            self.monitor.trains_again("the model that it trains")
        return self.training

    def _on_call(self, model: keras.Model, call: Any, *args: Any, **kwargs: Any) -> Any:
        run = partial(call, model, *args, **kwargs)
        given = dict(zip(("inputs", "training", "mask"), args, strict=False)) | kwargs
        inputs = tf.nest.flatten(given.get("inputs"))
        has_values = all(isinstance(x, np.ndarray) or tf.is_tensor(x) for x in inputs)
        is_frozen = model.built and not model.trainable_weights
        if self._is_inside or is_frozen or not (has_values and tf.executing_eagerly()):
            return run()
        return self.tape_hooks.called(model, run, given)

    def _on_gradient(
        self, tape: tf.GradientTape, gradient: Any, target: Any, sources: Any, *args: Any, **kw: Any
    ) -> Any:
        compute = partial(gradient, tape, target, sources, *args, **kw)
        if not tf.executing_eagerly():
            return compute()
        if not self._is_inside:
            return self.tape_hooks.gradient(compute, target, sources)
        gradients = compute()
        if self.training:
            self.training.add_gradients(tf.nest.flatten(sources), tf.nest.flatten(gradients))
        return gradients

    def _on_apply(
        self, optimizer: Any, apply: Any, grads: Any, trainable_variables: Any = None
    ) -> Any:
        gradients = list(grads)
        own = self.training.variables if self.training else []
        variables = own if trainable_variables is None else list(trainable_variables)
        run = partial(apply, optimizer, gradients, None if variables is own else variables)
        return self._applying(optimizer, run, variables, gradients)

    def _on_apply_gradients(
        self, optimizer: Any, apply: Any, grads_and_vars: Any, *args: Any, **kwargs: Any
    ) -> Any:
        pairs = list(grads_and_vars)
        run = partial(apply, optimizer, pairs, *args, **kwargs)
        return self._applying(optimizer, run, [v for _, v in pairs], [g for g, _ in pairs])

    def _applying(
        self, optimizer: Any, apply: Callable[[], Any], variables: list[Any], gradients: list[Any]
    ) -> Any:
        monitor = self.monitor
        training = self.training
        if not training:
            return apply()
        if not monitor.is_dry:
            training.add_given(variables, gradients)
        if self._is_inside:
            return apply()
        training.use(optimizer)
        rate = training.rate()
        scale = 1.0
        with self.inside():
            if monitor.is_dry:
                training.count_step()
            else:
                scale = monitor.gradient_scale
                training.probe.check_weights()
                apply()
        if training.ends_update and not self.tape_hooks.losses.end_update():
            monitor.changed("its loss")
        training.applied(rate, scale)
        return None
