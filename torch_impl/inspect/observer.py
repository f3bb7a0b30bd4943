"""Reads and probes a live PyTorch model, its loss and its optimizer, in the neutral form."""

from collections import Counter
from collections.abc import Iterable
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from torch_impl.build import Loss
from torch_impl.gradients import GradientHooks
from torch_impl.input_pipeline import from_host, to_device
from torch_impl.inspect import optimizers
from torch_impl.inspect.describe import forward_hooks
from torch_impl.inspect.precision import Float32OverflowDetector, HalfPrecisionOverride
from torch_impl.inspect.traced_model import CallOptions, TracedModel
from torch_impl.objective import Objective
from torch_impl.updater import Updater
from twinrun.shared.model.description import Tensors
from twinrun.shared.model.optimizer import OptimizerSettings
from twinrun.shared.parity.observer import Observation
from twinrun.shared.train.plan import Batch


class TorchObserver:
    """The `Observer` and `HasGradientHooks` of a model that something else owns and trains.

    A pass in training mode moves BatchNorm's statistics, which `set_weights` can put back.
    """

    def __init__(self, objective: Objective, updater: Updater, hooks: GradientHooks) -> None:
        self._objective = objective
        self._updater = updater
        self._hooks = hooks
        self._traced = objective.traced
        self._trace = objective.traced.trace
        self.description = self._trace.description

    @classmethod
    def attach(
        cls,
        model: nn.Module,
        optimizer: Optimizer,
        loss: Loss,
        sample: np.ndarray,
        options: CallOptions,
    ) -> Self:
        """Observes a model that any loop trains. `sample` holds `PROBE_SAMPLES` of its inputs.

        Its gradient hooks stay in the backward pass, so `hooked` has none to apply.
        """
        device = next(model.parameters()).device
        half = HalfPrecisionOverride()
        gpus = [device] if device.type == "cuda" else []
        with torch.random.fork_rng(gpus), half.watch_autocast():
            traced = TracedModel(model, to_device(sample, device), options, half)
        updater = Updater(optimizer)
        optimizer.register_step_pre_hook(lambda *_: updater.record_rates())
        return cls(Objective(traced, loss, device), updater, GradientHooks([], defer=False))

    def weights(self, names: Iterable[str] | None = None) -> Tensors:
        weights = self._trace.weights
        return {name: weights[name].read() for name in (weights if names is None else names)}

    def set_weights(self, weights: Tensors) -> None:
        for name, value in weights.items():
            self._trace.weights[name].write(value)

    def optimizer_state(self) -> Tensors:
        return optimizers.neutral_state(self._updater, self._trace.weights)

    def optimizer_settings(self) -> dict[str, OptimizerSettings]:
        optimizer = self._updater.optimizer
        groups = {each: group for group in optimizer.param_groups for each in group["params"]}
        return {
            name: optimizers.settings(optimizer, groups[weight.trained[0]])
            for name, weight in self._trace.trained.items()
            if weight.trained[0] in groups
        }

    def predict(self, inputs: np.ndarray) -> np.ndarray:
        with self._traced.evaluating():
            return self.with_all_dropout(inputs, [])

    def with_all_dropout(self, inputs: np.ndarray, masks: list[np.ndarray]) -> np.ndarray:
        with torch.no_grad(), self._traced.fused_dropout_on():
            outputs = self._objective.outputs(self._tensor(inputs), [*map(self._tensor, masks)])
        return self._trace.keras_outputs(outputs)

    def observe(self, batch: Batch, *, gradients: bool) -> Observation:
        values: Tensors = {}
        calls = Counter[nn.Module]()

        def record(module: nn.Module, inputs: list[Tensor], outputs: list[Tensor]) -> None:
            calls[module] += 1
            count = calls[module]
            suffix = f" {count}" if count > 1 else ""
            for points in self._trace.hook_points.get(module, [])[count - 1 : count]:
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
        output = self._trace.keras_outputs(outputs)
        return Observation(values, output, loss.item(), found, sorted(overflows.functions))

    def set_epsilon(self, layer: str, epsilon: float) -> None:
        for module, calls in self._trace.hook_points.items():
            if calls[0]["input"].layer == layer:
                module.eps = epsilon  # type: ignore[assignment]

    def loss_of(self, outputs: np.ndarray, targets: np.ndarray) -> float:
        shape = len(outputs), *self._traced.sample_outputs.shape[1:]
        order = self._trace.output.on(self._objective.device)
        permuted = order.from_keras(self._tensor(outputs), shape).contiguous()
        return float(self._objective.loss(permuted, self._tensor(targets)))

    def hooked(self, gradients: Tensors) -> Tensors:
        trained = self._trace.trained
        weights = {n: w for n, w in trained.items() if self._hooks.deferred.keys() & w.trained}
        before = {each: torch.zeros_like(each) for w in weights.values() for each in w.trained}
        for name, weight in weights.items():
            weight.write(gradients[name], before.__getitem__)
        after = {each: self._hooks.apply(each, gradient) for each, gradient in before.items()}
        return {name: weight.read(after.__getitem__) for name, weight in weights.items()}

    def _gradients(self, total: Tensor) -> Tensors:
        """Avoids `backward`, which would write `.grad` and which DDP would take for a step."""
        parameters = [each for each in self._objective.model.parameters() if each.requires_grad]
        gradients = torch.autograd.grad(total, parameters, materialize_grads=True)
        found: dict[Tensor, Tensor] = dict(zip(parameters, gradients, strict=True))
        return self._trace.read_trained(lambda parameter: found[parameter].to_dense())

    def _tensor(self, array: np.ndarray) -> Tensor:
        return to_device(array, self._objective.device)
