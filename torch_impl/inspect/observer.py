"""The `Observer` of a live PyTorch model."""

from collections import Counter
from collections.abc import Iterable
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from torch_impl.build import Loss
from torch_impl.compat import GradientHook, gradient_hooks
from torch_impl.gradients import gradient_of, gradients_by_backward
from torch_impl.input_pipeline import from_host, to_device
from torch_impl.inspect import optimizers
from torch_impl.inspect.describe import trace
from torch_impl.inspect.hooks import HookedModel, forward_hooks
from torch_impl.inspect.precision import Float32OverflowDetector
from torch_impl.objective import Objective
from torch_impl.updater import Updater
from twinrun.shared.config.schema import ModelConfig
from twinrun.shared.model.description import Tensors
from twinrun.shared.model.optimizer import OptimizerSettings
from twinrun.shared.parity.observer import Observation
from twinrun.shared.train.plan import Batch


class TorchObserver:
    """Reads and probes a model, its optimizer and its loss, whichever loop trains them.

    A pass in training mode moves BatchNorm's statistics, which `set_weights` can put back.
    """

    def __init__(self, objective: Objective, updater: Updater) -> None:
        self._objective = objective
        self._updater = updater
        self._hooked = objective.hooked
        self._traced = objective.traced
        self.description = self._traced.description
        self._deferred_hooks: dict[Tensor, list[list[GradientHook]]] = {}

    @classmethod
    def attach(
        cls, model: nn.Module, optimizer: Optimizer, loss: Loss, sample: np.ndarray, *, images: bool
    ) -> Self:
        """Observes a model that any loop trains. `sample` holds `PROBE_SAMPLES` of its inputs."""
        device = next(model.parameters()).device
        hooked = HookedModel(model, images)
        gpus = [device] if device.type == "cuda" else []
        with torch.random.fork_rng(gpus), hooked.half.watch_autocast():
            traced = trace(hooked, to_device(sample, device), ModelConfig())
        updater = Updater(optimizer, traced.weights)
        optimizer.register_step_pre_hook(lambda *_: updater.record_rates())
        return cls(Objective(hooked, traced, loss, device), updater)

    def weights(self, names: Iterable[str] | None = None) -> Tensors:
        weights = self._traced.weights
        return {name: weights[name].read() for name in (weights if names is None else names)}

    def set_weights(self, weights: Tensors) -> None:
        for name, value in weights.items():
            self._traced.weights[name].write(value)

    def optimizer_state(self) -> Tensors:
        return self._updater.neutral_state()

    def optimizer_settings(self) -> dict[str, OptimizerSettings]:
        optimizer = self._updater.optimizer
        groups = {each: group for group in optimizer.param_groups for each in group["params"]}
        return {
            name: optimizers.settings(optimizer, groups[weight.trained[0]])
            for name, weight in self._traced.trained.items()
            if weight.trained[0] in groups
        }

    def predict(self, inputs: np.ndarray) -> np.ndarray:
        with self._hooked.evaluating():
            return self.with_all_dropout(inputs, [])

    def with_all_dropout(self, inputs: np.ndarray, masks: list[np.ndarray]) -> np.ndarray:
        with torch.no_grad(), self._hooked.fused_dropout_on():
            outputs = self._objective.outputs(self._tensor(inputs), [*map(self._tensor, masks)])
        return self._traced.keras_outputs(outputs)

    def observe(self, batch: Batch, *, gradients: bool) -> Observation:
        values: Tensors = {}
        calls = Counter[nn.Module]()

        def record(module: nn.Module, inputs: list[Tensor], outputs: list[Tensor]) -> None:
            calls[module] += 1
            count = calls[module]
            suffix = f" {count}" if count > 1 else ""
            for points in self._traced.hook_points.get(module, [])[count - 1 : count]:
                for end, point in points.items():
                    tensor = inputs[0] if end == "input" else outputs[0]
                    values[f"{point.layer}/{end}{suffix}"] = point.order.to_keras(tensor).numpy()

        objective = self._objective
        device_batch = from_host(batch, objective.device)
        overflows = Float32OverflowDetector()
        with torch.set_grad_enabled(gradients), forward_hooks(objective.model, record), overflows:
            outputs = objective.outputs(device_batch.inputs, device_batch.masks)
            loss = objective.loss(outputs, device_batch.targets)
            total = loss + objective.penalty()
        found = self._gradients(total) if gradients else {}
        output = self._traced.keras_outputs(outputs)
        return Observation(values, output, loss.item(), found, sorted(overflows.functions))

    def set_epsilon(self, layer: str, epsilon: float) -> None:
        for module, calls in self._traced.hook_points.items():
            if calls[0]["input"].layer == layer:
                module.eps = epsilon  # type: ignore[assignment]

    def loss_of(self, outputs: np.ndarray, targets: np.ndarray) -> float:
        shape = len(outputs), *self._traced.sample_outputs.shape[1:]
        order = self._traced.output_order.on(self._objective.device)
        permuted = order.from_keras(self._tensor(outputs), shape).contiguous()
        return float(self._objective.loss(permuted, self._tensor(targets)))

    def defer_gradient_hooks(self, parameters: list[Tensor]) -> None:
        """Takes the parameters' gradient hooks out of the backward pass, for `hooked` to apply."""
        for parameter in parameters:
            if any(live := gradient_hooks(parameter)):
                self._deferred_hooks[parameter] = [[d.pop(key) for key in list(d)] for d in live]

    def hooked(self, gradients: Tensors) -> Tensors:
        trained = self._traced.trained
        weights = {n: w for n, w in trained.items() if self._deferred_hooks.keys() & w.trained}
        before = {each: torch.zeros_like(each) for w in weights.values() for each in w.trained}
        for name, weight in weights.items():
            weight.write(gradients[name], before.__getitem__)
        after = {each: self._apply_hooks(each, gradient) for each, gradient in before.items()}
        return {name: weight.read(after.__getitem__) for name, weight in weights.items()}

    def _apply_hooks(self, parameter: Tensor, gradient: Tensor) -> Tensor:
        on_gradient, after_accumulation = self._deferred_hooks.get(parameter, ([], []))
        for hook in on_gradient:
            gradient = gradient if (changed := hook(gradient)) is None else changed
        original = parameter.grad
        parameter.grad = gradient
        for hook in after_accumulation:
            hook(parameter)
        gradient = gradient_of(parameter)
        parameter.grad = original
        return gradient

    def _gradients(self, total: Tensor) -> Tensors:
        """Leaves each `.grad` as it is, for the loop that trains the model."""
        parameters = [each for each in self._objective.model.parameters() if each.requires_grad]
        if self._traced.uses_checkpointing:  # The reentrant kind refuses `autograd.grad`.
            gradients = gradients_by_backward(total, parameters)
        else:
            gradients = list(torch.autograd.grad(total, parameters, materialize_grads=True))
        found: dict[Tensor, Tensor] = dict(zip(parameters, gradients, strict=True))
        return self._traced.read_trained(lambda parameter: found[parameter].to_dense())

    def _tensor(self, array: np.ndarray) -> Tensor:
        return to_device(array, self._objective.device)
