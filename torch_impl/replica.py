"""One worker's PyTorch model, loss and optimizer, in the neutral form."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from shared.description import STATISTICS, Tensors
from shared.factories import first_use
from shared.files import replacing
from shared.interfaces import Observation, Setup, State
from shared.plan import Batch
from torch_impl import optimizer_state
from torch_impl.building import build_model, build_updater
from torch_impl.catalog import Pick
from torch_impl.feeding import HostFeed
from torch_impl.objective import Objective, model_input
from torch_impl.saving import Saver
from torch_impl.tracing import fuses_dropout, trace, watching


def gradient_of(parameter: Tensor) -> Tensor:
    if parameter.grad is None:
        parameter.grad = torch.zeros_like(parameter)
    return parameter.grad


class TorchReplica:
    def __init__(self, setup: Setup) -> None:
        self.setup, self.model, config = setup, build_model(setup), setup.config
        self.device = torch.device("cuda" if setup.on_gpu else "cpu")
        self.feeds_itself, self._feed = setup.data_on_device, HostFeed(self.device)
        self._own_tf32 = {name: use.fp32_precision == "tf32" for name, use in _tf32_uses().items()}
        inputs, targets = setup.probe()
        images, dtype = setup.data.kind == "image", torch.get_default_dtype()
        probe = model_input(torch.from_numpy(inputs), images, channels_last=False)
        hint = f"It was given {probe.dtype} of shape {tuple(probe.shape)}; data.shape changes that."
        with first_use("The PyTorch model's first call", config.precision, hint):
            with torch.no_grad():
                outputs = self.model.cpu().eval()(probe.clone())  # Lazy modules take shape.
            self._traced = trace(self.model, probe, dtype, images, config.model)
        self.description, self._weights = self._traced.description, self._traced.weights
        # A GPU gains from channels-last only with its tensor cores, and else pays for transposes.
        gains = not setup.on_gpu or config.tf32 or config.precision == "bfloat16"
        gains = gains and images and dtype == torch.float32
        channels_last = gains and self._try_channels_last(probe)
        if setup.on_gpu:
            self._move_to_gpu()
        for name in self.description.unused:
            self.model.get_parameter(name).requires_grad_(False)  # DDP would wait for them.
        for module in filter(fuses_dropout, self.model.modules() if setup.checking else ()):
            module.dropout = 0.0  # type: ignore[assignment]
        self._trained = {name: weight for name, weight in self._weights.items() if weight.trained}
        self.parameters = [each for each in self.model.parameters() if each.requires_grad]
        self.statistics = [w.tensors[0] for n, w in self._weights.items() if n.endswith(STATISTICS)]
        self.objective = Objective(setup, self.model, self._traced, channels_last, self.device)
        with first_use("loss.torch", config.precision, "It is called as loss(output, target)."):
            self.objective.loss(outputs.to(self.device), self._feed.tensor(targets))
        self.updater = build_updater(setup, self.model)
        self._saver = Saver(self.model, self._weights, self.updater)

    def update(self, step: int, planned_rate: float) -> float:
        """Applies the gradients. Gives the rate that it used."""
        if not self.setup.config.optimizer.torch:
            self.updater.optimizer.param_groups[0]["lr"] = planned_rate
        return self.updater.update(step)

    def gradients(self) -> Tensors:
        return self._neutral(gradient_of)

    def set_gradients(self, gradients: Tensors) -> None:
        for name, value in gradients.items():
            self._trained[name].write(value, gradient_of)

    def weights(self, names: list[str] | None = None) -> Tensors:
        return {n: self._weights[n].read() for n in (self._weights if names is None else names)}

    def set_weights(self, weights: Tensors) -> None:
        for name, value in weights.items():
            self._weights[name].write(value)

    def state(self, step: int) -> State:
        return self._saver.state(step)

    def restore(self, state: State) -> None:
        planned = None if self.setup.config.optimizer.torch else self.setup.plan.rate(state.step)
        self._saver.restore(state, planned)

    def optimizer_state(self) -> Tensors:
        return self._saver.neutral_slots()

    def optimizer_settings(self, step: int) -> dict[str, dict[str, Any]]:
        optimizer, trained = self.updater.optimizer, self._trained.items()
        groups = {n: optimizer_state.group_of(optimizer, w.trained[0]) for n, w in trained}
        planned = {} if self.setup.config.optimizer.torch else {"lr": self.setup.plan.rate(step)}
        return {n: optimizer_state.settings(optimizer, g) | planned for n, g in groups.items() if g}

    def planned_rates(self, steps: int) -> np.ndarray:
        if not self.setup.config.optimizer.torch:
            return self.setup.plan.rates(steps)[None]
        return optimizer_state.planned_rates(build_updater(self.setup, self.model), steps)

    def predict(self, inputs: np.ndarray) -> np.ndarray:
        with self._evaluating():
            return self._in_keras_order(self.objective.outputs(self._feed.tensor(inputs), []))

    def evaluate(self, inputs: np.ndarray, targets: np.ndarray) -> tuple[float, float]:
        tensor = self._feed.tensor
        with self._evaluating():
            total, figures = self.objective.forward(tensor(inputs), tensor(targets), [])
        return float(total), float(figures[-1])

    def observe(self, batch: Batch, *, gradients: bool) -> Observation:
        values, times, fed = {}, Counter[nn.Module](), self._feed(batch)

        def record(module: nn.Module, inputs: list[Tensor], outputs: list[Tensor]) -> None:
            times[module] += 1
            again = f" {times[module]}" if times[module] > 1 else ""
            for first, last in self._traced.taps.get(module, [])[times[module] - 1 : times[module]]:
                values[f"{first.layer}/input{again}"] = first.arrangement.to_keras(inputs[0])
                if last:
                    values[f"{last.layer}/output{again}"] = last.arrangement.to_keras(outputs[0])

        with torch.set_grad_enabled(gradients), watching(self.model, record):
            outputs = self.objective.outputs(fed.inputs, fed.masks)
            loss = self.objective.loss(outputs, fed.targets)
            total = loss + self.objective.penalty()
        found = {}
        if gradients:  # Not by `backward`, which DDP would take for a step.
            each = torch.autograd.grad(total, self.parameters, materialize_grads=True)
            by_id = dict(zip(map(id, self.parameters), each, strict=True))
            found = self._neutral(lambda parameter: by_id[id(parameter)])
        arrays = {name: value.numpy() for name, value in values.items()}
        return Observation(arrays, self._in_keras_order(outputs), loss.item(), found)

    def set_epsilon(self, layer: str, epsilon: float) -> None:
        for module, taps in self._traced.taps.items():
            if taps[0][0].layer == layer:
                module.eps = epsilon  # type: ignore[assignment]

    def uses_tf32(self) -> dict[str, bool]:
        return self._own_tf32

    def set_unnamed(self, own: Tensors) -> list[str]:
        return self._saver.set_unnamed(own)

    def export(self, folder: Path) -> None:
        tensors = {name: t.cpu().contiguous() for name, t in self.model.state_dict().items()}
        with replacing(folder / "state_dict.pt") as scratch:
            torch.save(tensors, scratch)

    @contextmanager
    def profiled(self, trace: Path) -> Iterator[None]:
        with torch.profiler.profile() as profile:
            yield
        with replacing(trace) as scratch:
            profile.export_chrome_trace(str(scratch))

    def peak_device_bytes(self) -> int | None:
        return torch.cuda.max_memory_allocated() if self.setup.on_gpu else None

    @contextmanager
    def _evaluating(self) -> Iterator[None]:
        self.model.eval()
        with torch.no_grad():
            yield
        self.model.train()

    def _move_to_gpu(self) -> None:
        """`to` alone would put new buffers in place of those that the trace refers to."""
        for buffer in self.model.buffers():
            buffer.data = buffer.data.to(self.device)
        self.model.to(self.device)
        for use in _tf32_uses().values():
            use.fp32_precision = "tf32" if self.setup.config.tf32 else "ieee"
        torch.backends.cudnn.rnn.fp32_precision = use.fp32_precision  # type: ignore[attr-defined]

    def _try_channels_last(self, probe: Tensor) -> bool:
        """Convolutions run faster so, but a model that calls `view` on their output cannot."""
        if probe.ndim != 4:
            return False
        try:
            self.model.to(memory_format=torch.channels_last)
            with torch.no_grad():
                self.model.eval()(probe.clone(memory_format=torch.channels_last))
        except RuntimeError:
            for parameter in self.model.parameters():
                parameter.data = parameter.data.clone(memory_format=torch.contiguous_format)
            return False
        finally:
            self.model.train()
        return True

    def _neutral(self, pick: Pick) -> Tensors:
        return {name: weight.read(pick) for name, weight in self._trained.items()}

    def _in_keras_order(self, outputs: Tensor) -> np.ndarray:
        return self._traced.output.to_keras(outputs).reshape(len(outputs), -1).numpy()


def _tf32_uses() -> dict[str, Any]:
    backends: Any = torch.backends
    return {"matrix products": backends.cuda.matmul, "convolutions": backends.cudnn.conv}
