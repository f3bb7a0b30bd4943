"""One worker's PyTorch model, loss and optimizer, in the neutral form."""

from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from torch_impl.building import build_model
from torch_impl.feeding import HostFeed
from torch_impl.gradients import Hooks, from_rows, gradient_of, to_rows
from torch_impl.inspect import optimizers as optimizer_state
from torch_impl.inspect.catalog import Pick
from torch_impl.inspect.describe import fuses_dropout, trace, watching
from torch_impl.inspect.dropout import UnfusedAttention
from torch_impl.inspect.modes import Modes
from torch_impl.inspect.precision import Float32Range, Widening
from torch_impl.objective import Objective, model_input
from torch_impl.recipe import RecipeBuilder, lightning_base
from torch_impl.saving import Saver
from twinrun.shared.files import replacing
from twinrun.shared.model.description import STATISTICS, Tensors
from twinrun.shared.model.factories import first_use
from twinrun.shared.model.gradients import StepGradients
from twinrun.shared.model.info import ModelInfo, collecting_warnings
from twinrun.shared.model.state import TrainingState
from twinrun.shared.parity.bridge import Bridge
from twinrun.shared.parity.observer import Alternative, Observation
from twinrun.shared.train.plan import Batch
from twinrun.shared.train.replica import EvalMetrics, ReplicaSpec


class TorchReplica:
    def __init__(self, spec: ReplicaSpec) -> None:
        self.spec, config = spec, spec.config
        self.device = torch.device("cuda" if spec.on_gpu else "cpu")
        self._widening, self._warnings = Widening(), list[str]()
        inputs, targets = spec.probe()
        images = spec.data.kind == "image"
        probe = model_input(torch.from_numpy(inputs), images, channels_last=False)
        with self._widening.noting_autocast():
            outputs = self._build_and_trace(probe)
        self.data_on_device, self._feed = spec.data_on_device, HostFeed(self.device)
        self._own_tf32 = {name: use.fp32_precision == "tf32" for name, use in _tf32_uses().items()}
        self.description, self._weights = self._traced.description, self._traced.weights
        # A GPU gains from channels-last only with its tensor cores, and else pays for transposes.
        gains = not spec.on_gpu or config.tf32 or config.precision == "bfloat16"
        gains = gains and images and config.dtype == "float32"
        channels_last = gains and self._try_channels_last(probe)
        if spec.on_gpu:
            self._move_to_gpu()
        for name in self.description.unused:
            self.model.get_parameter(name).requires_grad_(False)  # DDP would wait for them.
        fusing: list[Any] = list(filter(fuses_dropout, self.model.modules()))
        self._fused_rates = {
            module: module.dropout for module in fusing if spec.disable_fused_dropout
        }
        self._switch_fused_dropout(on=False)
        self._trained = {name: weight for name, weight in self._weights.items() if weight.trained}
        self.parameters = [each for each in self.model.parameters() if each.requires_grad]
        self.statistics = [w.tensors[0] for n, w in self._weights.items() if n.endswith(STATISTICS)]
        self._recipe_builder = RecipeBuilder(spec, self.model, self._traced)
        self.recipe, self.updater = self._recipe_builder.recipe, self._recipe_builder.updater
        self._output, outputs = self._traced.output.on(self.device), outputs.to(self.device)
        self._output_shape = outputs.shape[1:]
        with first_use("loss.torch", config.precision, "It is called as loss(output, target)."):
            loss = self._recipe_builder.loss(outputs, self._output)
            with collecting_warnings(self._warnings):
                loss(outputs, self._feed.tensor(targets))
        adapted = (
            self._adapted if spec.disable_fused_dropout or self._widening.computes_in else None
        )
        self.objective = Objective(
            spec, self.model, adapted, loss, self._traced, channels_last, self.device
        )
        self._hooks = Hooks(list(self.parameters), take=spec.defer_gradient_hooks)
        self._saver = Saver(self.model, self._weights, self.updater)

    @property
    def observer(self) -> Any:
        return Bridge(self)

    def info(self, *, with_spec: bool = False) -> ModelInfo:
        optimized = self.optimizer_settings(1)
        left_out = [name for name in self._trained if name not in optimized]
        return ModelInfo(
            description=self.description,
            recipe=self.recipe,
            untrained=self.description.frozen + left_out + self._traced.unreached,
            gradient_hooks=self._hooks.found,
            low_precision=self._widening.found,
            tf32=self._own_tf32,
            half_layers=self._half_layers(),
            warnings=self._warnings,
            eval_undone=self._modes.undone,
        )

    def update(self, step: int, planned_rate: float) -> float:
        """Applies the gradients. Gives the rate that it used."""
        for group in self.updater.optimizer.param_groups if self.recipe.follows_plan else ():
            group["lr"] = planned_rate
        return self.updater.update(step)

    def restart_optimizer(self) -> None:
        self.model.zero_grad()
        self.updater = self._recipe_builder.another_updater()

    def gradients(self) -> StepGradients:
        def dense(parameter: Tensor) -> Tensor:
            gradient = parameter.grad
            return torch.zeros_like(parameter) if gradient is None else gradient.to_dense()

        found = {name: weight.trained[0].grad for name, weight in self._trained.items()}
        sparse = {name: to_rows(g) for name, g in found.items() if g is not None and g.is_sparse}
        return StepGradients(self._neutral(dense), sparse)

    def set_gradients(self, gradients: StepGradients) -> None:
        """A sparse gradient stays sparse, since some optimizers take no other."""
        for name, value in gradients.dense.items():
            weight = self._trained[name]
            parameter = weight.trained[0]
            if parameter.grad is None and not value.any():
                continue  # The optimizer skips it, as Keras's does.
            if not gradient_of(parameter).is_sparse:
                weight.write(value, gradient_of)
            elif name in gradients.sparse:
                parameter.grad = from_rows([gradients.sparse[name]], parameter)
            else:
                parameter.grad = parameter.new_tensor(value).reshape_as(parameter).to_sparse(1)

    def hooked(self, gradients: Tensors) -> Tensors:
        weights = {
            n: w for n, w in self._trained.items() if any(t in self._hooks for t in w.trained)
        }
        held = {each: torch.zeros_like(each) for w in weights.values() for each in w.trained}
        for name, weight in weights.items():
            weight.write(gradients[name], held.__getitem__)
        held = {parameter: self._hooks.apply(parameter, held[parameter]) for parameter in held}
        return {name: weight.read(held.__getitem__) for name, weight in weights.items()}

    def alternatives(self, gradients: StepGradients, rate: float) -> Iterator[Alternative]:
        return iter(())

    def weights(self, names: list[str] | None = None) -> Tensors:
        return {n: self._weights[n].read() for n in (self._weights if names is None else names)}

    def set_weights(self, weights: Tensors) -> None:
        for name, value in weights.items():
            self._weights[name].write(value)

    def state(self, step: int) -> TrainingState:
        return self._saver.state(step)

    def restore(self, state: TrainingState) -> None:
        planned = self.spec.plan.rate(state.step) if self.recipe.follows_plan else None
        self._saver.restore(state, planned)

    def optimizer_state(self) -> Tensors:
        return self._saver.neutral_slots()

    def optimizer_settings(self, step: int) -> dict[str, dict[str, Any]]:
        optimizer, trained = self.updater.optimizer, self._trained.items()
        groups = {n: optimizer_state.group_of(optimizer, w.trained[0]) for n, w in trained}
        planned = {"lr": self.spec.plan.rate(step)} if self.recipe.follows_plan else {}
        return {n: optimizer_state.settings(optimizer, g) | planned for n, g in groups.items() if g}

    def planned_rates(self, steps: int) -> np.ndarray:
        if self.recipe.follows_plan:
            return self.spec.plan.rates(steps)[None]
        return optimizer_state.planned_rates(self._recipe_builder.another_updater(), steps)

    def predict(self, inputs: np.ndarray) -> np.ndarray:
        with self._modes.evaluating(), self._fused_dropout_on():
            return self._in_keras_order(self.objective.outputs(self._feed.tensor(inputs), []))

    def evaluate(self, inputs: np.ndarray, targets: np.ndarray) -> EvalMetrics:
        with self._modes.evaluating():
            outputs = self.objective.outputs(self._feed.tensor(inputs), [])
            loss, penalty, correct = self.objective.figures(outputs, self._feed.tensor(targets))[1]
        squares = 0.0
        if not self.spec.data.classes:
            squares = np.mean((self._in_keras_order(outputs).ravel() - targets.ravel()) ** 2)
        return EvalMetrics(*map(float, (loss, penalty, correct, squares)))

    def observe(self, batch: Batch, *, gradients: bool) -> Observation:
        values, times, fed = {}, Counter[nn.Module](), self._feed(batch)

        def record(module: nn.Module, inputs: list[Tensor], outputs: list[Tensor]) -> None:
            times[module] += 1
            again = f" {times[module]}" if times[module] > 1 else ""
            for first, last in self._traced.taps.get(module, [])[times[module] - 1 : times[module]]:
                values[f"{first.layer}/input{again}"] = first.arrangement.to_keras(inputs[0])
                if last:
                    values[f"{last.layer}/output{again}"] = last.arrangement.to_keras(outputs[0])

        narrow = Float32Range()
        with torch.set_grad_enabled(gradients), watching(self.model, record), narrow:
            outputs = self.objective.outputs(fed.inputs, fed.masks)
            loss = self.objective.loss(outputs, fed.targets)
            total = loss + self.objective.penalty()
        found = {}
        if gradients:  # Not by `backward`, which DDP would take for a step.
            each = torch.autograd.grad(total, self.parameters, materialize_grads=True)
            by_id = dict(zip(map(id, self.parameters), each, strict=True))
            found = self._neutral(lambda parameter: by_id[id(parameter)].to_dense())
        arrays = {name: value.numpy() for name, value in values.items()}
        output = self._in_keras_order(outputs)
        return Observation(arrays, output, loss.item(), found, sorted(narrow.exceeded))

    def set_epsilon(self, layer: str, epsilon: float) -> None:
        for module, taps in self._traced.taps.items():
            if taps[0][0].layer == layer:
                module.eps = epsilon  # type: ignore[assignment]

    def loss_of(self, outputs: np.ndarray, targets: np.ndarray) -> float:
        shape = len(outputs), *self._output_shape
        arranged = self._output.from_keras(self._feed.tensor(outputs), shape).contiguous()
        return float(self.objective.loss(arranged, self._feed.tensor(targets)))

    def with_all_dropout(self, inputs: np.ndarray, masks: list[np.ndarray]) -> np.ndarray:
        tensor = self._feed.tensor
        with torch.no_grad(), self._fused_dropout_on():
            return self._in_keras_order(
                self.objective.outputs(tensor(inputs), [*map(tensor, masks)])
            )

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
        return torch.cuda.max_memory_allocated() if self.spec.on_gpu else None

    def _build_and_trace(self, probe: Tensor) -> Tensor:
        """Gives the model's outputs for `probe`."""
        config, model = self.spec.config, build_model(self.spec)
        self._widening.note_weights(model)
        self.model = model.to("cpu", torch.get_default_dtype())
        under_lightning = config.framework == "lightning" or bool(lightning_base(model))
        self._modes = Modes(model, under_lightning=under_lightning)
        hint = f"It was given {probe.dtype} of shape {tuple(probe.shape)}; data.shape changes that."
        with first_use("The PyTorch model's first call", config.precision, hint):
            with self._modes.evaluating(), self._adapted(), collecting_warnings(self._warnings):
                outputs: Tensor = model(probe.clone())  # Lazy modules take shape.
            self._traced = trace(model, self._modes, self._adapted, probe, self.spec)
        return outputs

    def _half_layers(self) -> list[str]:
        half = (
            n for n, w in self._weights.items() if w.tensors[0] in self._widening.half_parameters
        )
        return sorted({name.rpartition("/")[0] for name in half})

    @contextmanager
    def _adapted(self) -> Iterator[None]:
        with ExitStack() as stack:
            if self.spec.config.precision != "bfloat16":
                stack.enter_context(self._widening)
            if self.spec.disable_fused_dropout:
                stack.enter_context(UnfusedAttention())
            yield

    def _switch_fused_dropout(self, *, on: bool) -> None:
        for module, rate in self._fused_rates.items():
            module.dropout = rate if on else 0.0

    @contextmanager
    def _fused_dropout_on(self) -> Iterator[None]:
        self._switch_fused_dropout(on=True)
        yield
        self._switch_fused_dropout(on=False)

    def _move_to_gpu(self) -> None:
        """`to` alone would put new buffers in place of those that the trace refers to."""
        for buffer in self.model.buffers():
            buffer.data = buffer.data.to(self.device)
        self.model.to(self.device)
        for use in _tf32_uses().values():
            use.fp32_precision = "tf32" if self.spec.config.tf32 else "ieee"
        torch.backends.cudnn.rnn.fp32_precision = use.fp32_precision  # type: ignore[attr-defined]

    def _try_channels_last(self, probe: Tensor) -> bool:
        """Convolutions run faster so, but a model that calls `view` on their output cannot."""
        if probe.ndim != 4:
            return False
        try:
            self.model.to(memory_format=torch.channels_last)
            with self._modes.evaluating(), self._adapted():
                self.model(probe.clone(memory_format=torch.channels_last))
        except RuntimeError:
            for parameter in self.model.parameters():
                parameter.data = parameter.data.clone(memory_format=torch.contiguous_format)
            return False
        return True

    def _neutral(self, pick: Pick) -> Tensors:
        return {name: weight.read(pick) for name, weight in self._trained.items()}

    def _in_keras_order(self, outputs: Tensor) -> np.ndarray:
        return self._traced.output.to_keras(outputs).reshape(len(outputs), -1).numpy()


def _tf32_uses() -> dict[str, Any]:
    backends: Any = torch.backends
    return {"matrix products": backends.cuda.matmul, "convolutions": backends.cudnn.conv}
