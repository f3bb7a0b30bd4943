"""The `Observer` of a live PyTorch model."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from torch_impl.compat import GradientHook, gradient_hooks
from torch_impl.gradients import gradient_of, gradients_by_backward
from torch_impl.input_pipeline import DeviceBatch, from_host, tensors, to_device
from torch_impl.inspect import optimizers
from torch_impl.inspect.calling import InputLayout
from torch_impl.inspect.describe import trace
from torch_impl.inspect.hooks import HookedModel, ModuleCall, forward_hooks
from torch_impl.inspect.precision import Float32OverflowDetector
from torch_impl.objective import Computed, Objective
from torch_impl.updater import Updater
from twinrun.shared.config.schema import ModelConfig
from twinrun.shared.data.arrays import members, packed_like
from twinrun.shared.data.dataset import Examples
from twinrun.shared.model.description import Tensors
from twinrun.shared.model.optimizer import OptimizerSettings
from twinrun.shared.parity.observer import Observation, Prediction
from twinrun.shared.train.plan import HostBatch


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
        cls,
        model: nn.Module,
        optimizer: Optimizer,
        loss: Callable[[Any, Any], Tensor],
        sample: Examples,
        layout: InputLayout,
    ) -> Self:
        """Observes a model that any loop trains. `sample` holds `PROBE_SAMPLES` samples."""
        device = next(model.parameters()).device
        hooked = HookedModel(model, layout)
        gpus = [device] if device.type == "cuda" else []
        with torch.random.fork_rng(gpus), hooked.half.watch_autocast():
            traced = trace(hooked, tensors(sample, device), ModelConfig())
        updater = Updater(optimizer, traced.weights)
        optimizer.register_step_pre_hook(lambda *_: updater.record_rates())
        objective = Objective(hooked, traced, lambda out, batch: loss(out, batch.targets), device)
        return cls(objective, updater)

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
        found = {
            name: optimizers.settings(optimizer, groups[weight.trained[0]])
            for name, weight in self._traced.trained.items()
            if weight.trained[0] in groups
        }
        hooks = self._updater.hooks
        return {name: hooks.declared(each) for name, each in found.items()} if hooks else found

    def predict(self, batch: HostBatch) -> Prediction:
        with self._hooked.evaluating():
            found = self._objective.compute(*self._on_device(batch), training=False)
        return Prediction(self._rows(found), found.total.item())

    def with_all_dropout(self, batch: HostBatch) -> Tensors:
        with torch.no_grad(), self._hooked.fused_dropout_on():
            return self._rows(self._objective.compute(*self._on_device(batch)))

    def observe(self, batch: HostBatch, *, gradients: bool) -> Observation:
        return self._observe(batch, gradients, {})

    def observe_from(self, batch: HostBatch, reference: Mapping[str, np.ndarray]) -> Observation:
        return self._observe(batch, False, reference)

    def set_epsilon(self, layer: str, epsilon: float) -> None:
        for module, calls in self._traced.hook_points.items():
            if any(point.layer == layer for point in calls[0].values()):
                module.eps = epsilon  # type: ignore[assignment]

    def loss_of(self, outputs: Tensors, batch: HostBatch) -> float:
        traced = self._traced
        if len(members(traced.sample_outputs)) != len(outputs):
            return np.nan
        device = self._objective.device
        shaped = (
            traced.from_keras_order(each.name, to_device(outputs[each.name], device)).contiguous()
            for each in traced.returned_outputs
        )
        returned = packed_like(traced.sample_outputs, shaped)
        examples, _ = self._on_device(batch)
        if not self._hooked.step:
            return float(self._objective.loss(returned, examples))
        with self._hooked.evaluating():
            return float(
                self._objective.compute(examples, [], training=False, outputs=returned).loss
            )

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

    def _observe(
        self, batch: HostBatch, gradients: bool, reference: Mapping[str, np.ndarray]
    ) -> Observation:
        values: Tensors = {}
        calls = Counter[nn.Module]()
        device = self._objective.device

        def record(call: ModuleCall) -> Tensor | None:
            calls[call.module] += 1
            count = calls[call.module]
            suffix = f" {count}" if count > 1 else ""
            replacement = None
            for points in self._traced.hook_points[call.module][count - 1 : count]:
                for end, point in points.items():
                    tensor = call.inputs[0] if end == "input" else call.outputs[0]
                    name = f"{point.layer}/{end}{suffix}"
                    values[name] = point.order.to_keras(tensor).numpy()
                    if (
                        end == "output"
                        and name in reference
                        and reference[name].size == tensor.numel()
                    ):
                        expected = to_device(reference[name], device)
                        replacement = torch.empty_like(tensor).copy_(
                            point.order.from_keras(expected, tensor.shape)
                        )
            return replacement

        overflows = Float32OverflowDetector()
        hooks = forward_hooks(self._traced.hook_points, record)
        with torch.set_grad_enabled(gradients), hooks, overflows:
            found = self._objective.compute(*self._on_device(batch))
            total = found.total
        return Observation(
            values=values,
            outputs=self._rows(found),
            loss=found.loss.item(),
            penalty=0.0 if found.penalty is None else found.penalty.item(),
            gradients=self._gradients(total) if gradients else {},
            overflows=sorted(overflows.functions),
        )

    def _rows(self, found: Computed) -> Tensors:
        outputs = self._traced.in_keras_order(found.returned).items()
        return {
            name: each.detach().reshape(len(each), -1).cpu().numpy().copy()
            for name, each in outputs
        }

    def _on_device(self, batch: HostBatch) -> DeviceBatch:
        return from_host(batch, self._objective.device)
