"""One worker's PyTorch model, loss and optimizer."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torch_impl.build import build_model
from torch_impl.gradients import GradientHooks, from_rows, gradient_of, to_rows
from torch_impl.input_pipeline import to_device
from torch_impl.inspect.observer import TorchObserver
from torch_impl.inspect.optimizers import planned_rates
from torch_impl.inspect.precision import HalfPrecisionOverride
from torch_impl.inspect.traced_model import CallOptions, TracedModel
from torch_impl.objective import Objective
from torch_impl.recipe import RecipeBuilder, lightning_base
from torch_impl.saving import Saver
from twinrun.shared.files import replacing
from twinrun.shared.model.description import STATISTICS, Tensors
from twinrun.shared.model.factories import first_use
from twinrun.shared.model.gradients import StepGradients
from twinrun.shared.model.info import ModelInfo, collecting_warnings
from twinrun.shared.model.state import TrainingState
from twinrun.shared.train.replica import EvalMetrics, ReplicaSpec


class TorchReplica:
    """Builds the model, loss and optimizer of a config, for a strategy to train."""

    def __init__(self, spec: ReplicaSpec) -> None:
        config = spec.config
        self.spec = spec
        self.device = torch.device("cuda" if spec.on_gpu else "cpu")
        inputs, targets = spec.probe()
        self._traced = _build_and_trace(spec, torch.from_numpy(inputs))
        self._trace = self._traced.trace
        self.model = self._traced.model
        self.description = self._trace.description
        self.data_on_device = spec.data_on_device
        self._user_tf32 = {name: op.fp32_precision == "tf32" for name, op in _tf32_ops().items()}
        # A GPU gains from channels-last only with its tensor cores, and else pays for transposes.
        gains = not spec.on_gpu or config.tf32 or config.precision == "bfloat16"
        if gains and spec.data.kind == "image" and inputs.ndim == 4 and config.dtype == "float32":
            self._traced.try_channels_last(torch.from_numpy(inputs))
        if spec.on_gpu:
            self._move_to_gpu()
        for name in self.description.unused:
            self.model.get_parameter(name).requires_grad_(False)  # DDP would wait for them.
        self.parameters: list[Tensor] = [p for p in self.model.parameters() if p.requires_grad]
        weights = self._trace.weights
        self.statistics = {n: w.tensors[0] for n, w in weights.items() if n.endswith(STATISTICS)}
        self._builder = RecipeBuilder(spec, self.model, self._trace)
        self.recipe = self._builder.recipe
        self.updater = self._builder.updater
        outputs = self._traced.sample_outputs.to(self.device)
        with first_use("loss.torch", config.precision, "It is called as loss(output, target)."):
            loss = self._builder.loss(outputs, self._trace.output.on(self.device))
            with collecting_warnings(self._traced.warnings):
                loss(outputs, to_device(targets, self.device))
        self.objective = Objective(self._traced, loss, self.device, bool(spec.data.classes))
        self._hooks = GradientHooks(self.parameters, defer=spec.defer_gradient_hooks)
        self._saver = Saver(self.model, weights, self.updater)
        self.observer = TorchObserver(self.objective, self.updater, self._hooks)

    def info(self, *, with_spec: bool = False) -> ModelInfo:
        optimized = self.observer.optimizer_settings()
        left_out = [name for name in self._trace.trained if name not in optimized]
        half = self._traced.half
        in_half = (n for n, w in self._trace.weights.items() if w.tensors[0] in half.parameters)
        return ModelInfo(
            description=self.description,
            recipe=self.recipe,
            untrained=self.description.frozen + left_out + self._trace.unreached,
            gradient_hooks=self._hooks.found,
            low_precision=half.found,
            tf32=self._user_tf32,
            half_layers=sorted({name.rpartition("/")[0] for name in in_half}),
            warnings=self._traced.warnings,
            eval_undone=self._traced.eval_undone,
        )

    def update(self, step: int, planned_rate: float) -> float:
        """Applies the gradients, and returns the learning rate that it used."""
        for group in self.updater.optimizer.param_groups if self.recipe.follows_plan else ():
            group["lr"] = planned_rate
        return self.updater.update(step)

    def restart_optimizer(self) -> None:
        """Replaces the optimizer that `update` steps. The observer goes on reading the first."""
        self.model.zero_grad()
        self.updater = self._builder.new_updater()

    def gradients(self) -> StepGradients:
        def dense(parameter: Tensor) -> Tensor:
            gradient = parameter.grad
            return torch.zeros_like(parameter) if gradient is None else gradient.to_dense()

        found = {name: weight.trained[0].grad for name, weight in self._trace.trained.items()}
        sparse = {name: to_rows(g) for name, g in found.items() if g is not None and g.is_sparse}
        return StepGradients(self._trace.read_trained(dense), sparse)

    def set_gradients(self, gradients: StepGradients) -> None:
        """Writes each `.grad`. A sparse one stays sparse, since some optimizers take no other."""
        for name, value in gradients.dense.items():
            weight = self._trace.trained[name]
            parameter = weight.trained[0]
            if parameter.grad is None and not value.any():
                continue  # The optimizer skips it, as Keras's does.
            if not gradient_of(parameter).is_sparse:
                weight.write(value, gradient_of)
            elif name in gradients.sparse:
                parameter.grad = from_rows([gradients.sparse[name]], parameter)
            else:
                parameter.grad = parameter.new_tensor(value).reshape_as(parameter).to_sparse(1)

    def weights(self) -> Tensors:
        return self.observer.weights()

    def set_weights(self, weights: Tensors) -> None:
        self.observer.set_weights(weights)

    def state(self, step: int) -> TrainingState:
        return self._saver.state(step)

    def restore(self, state: TrainingState) -> None:
        planned = self.spec.plan.rate(state.step) if self.recipe.follows_plan else None
        self._saver.restore(state, planned)

    def planned_rates(self, steps: int) -> np.ndarray:
        if self.recipe.follows_plan:
            return self.spec.plan.rates(steps)[None]
        return planned_rates(self._builder.new_updater(), steps)

    def evaluate(self, inputs: np.ndarray, targets: np.ndarray) -> EvalMetrics:
        with self._traced.evaluating():
            outputs = self.objective.outputs(to_device(inputs, self.device), [])
            _, metrics = self.objective.total_and_metrics(outputs, to_device(targets, self.device))
        squared_error = 0.0
        if not self.spec.data.classes:
            errors = self._trace.keras_outputs(outputs).ravel() - targets.ravel()
            squared_error = float(np.mean(errors**2))
        loss, penalty, correct = metrics.tolist()
        return EvalMetrics(loss, penalty, correct, squared_error)

    def set_unnamed(self, native: Tensors) -> list[str]:
        return self._saver.set_unnamed(native)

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

    def _move_to_gpu(self) -> None:
        # `to` alone would replace the buffers that the trace refers to.
        for buffer in self.model.buffers():
            buffer.data = buffer.data.to(self.device)
        self.model.to(self.device)
        op: Any
        for op in (*_tf32_ops().values(), torch.backends.cudnn.rnn):
            op.fp32_precision = "tf32" if self.spec.config.tf32 else "ieee"


def _build_and_trace(spec: ReplicaSpec, sample: Tensor) -> TracedModel:
    config = spec.config
    half = HalfPrecisionOverride()
    with half.watch_autocast():
        model = build_model(spec)
        half.record_weights(model)
        model.to("cpu", torch.get_default_dtype())
        options = CallOptions(
            images=spec.data.kind == "image",
            autocast=config.precision == "bfloat16",
            disable_fused_dropout=spec.disable_fused_dropout,
            calls_train=config.framework != "lightning" and not lightning_base(model),
            keep_order=config.model.keep_order,
            pairs=config.model.pairs,
        )
        shape = tuple((sample.movedim(-1, 1) if options.images else sample).shape)
        hint = f"It was given {sample.dtype} of shape {shape}; data.shape changes that."
        with first_use("The PyTorch model's first call", config.precision, hint):
            return TracedModel(model, sample, options, half)


def _tf32_ops() -> dict[str, Any]:
    backends: Any = torch.backends
    return {"matrix products": backends.cuda.matmul, "convolutions": backends.cudnn.conv}
