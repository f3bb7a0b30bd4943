"""One worker's PyTorch model, loss and optimizer."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from torch_impl.build import build_model, lightning_base
from torch_impl.compat import gradient_hooks
from torch_impl.constants import unround
from torch_impl.first_call import choose_call, first_call
from torch_impl.gradients import from_rows, gradient_of, to_rows
from torch_impl.input_pipeline import from_host, tensors
from torch_impl.inspect.hooks import HookedModel
from torch_impl.inspect.observer import TorchObserver
from torch_impl.inspect.pairing import trace_paired
from torch_impl.inspect.precision import HalfPrecisionOverride
from torch_impl.losses import DeclaredDivisors
from torch_impl.objective import Objective
from torch_impl.recipe import RecipeBuilder
from torch_impl.tf32 import set_tf32, tf32_in_use
from torch_impl.updater import assign, to_array
from twinrun.shared.data.arrays import members
from twinrun.shared.data.dataset import Examples
from twinrun.shared.files import replacing
from twinrun.shared.model.description import STATISTICS, Tensors
from twinrun.shared.model.factories import first_use
from twinrun.shared.model.gradients import StepGradients
from twinrun.shared.model.info import ModelInfo, collecting_warnings
from twinrun.shared.model.losses import classifies, regresses
from twinrun.shared.model.optimizer import runs_train_step
from twinrun.shared.model.state import TrainingState
from twinrun.shared.train.divisor import Divisor
from twinrun.shared.train.plan import HostBatch
from twinrun.shared.train.replica import EvalMetrics, Execution, ReplicaSpec

_NATIVE = "torch/model/"
"""Starts the checkpoint name of a tensor that is saved under its name in PyTorch."""


class TorchReplica:
    """Builds the model, loss and optimizer of a config, for a strategy to train."""

    def __init__(
        self,
        spec: ReplicaSpec,
        build: Callable[[ReplicaSpec], nn.Module] = build_model,
        recipe_builder: Callable[..., RecipeBuilder] = RecipeBuilder,
        half: HalfPrecisionOverride | None = None,
    ) -> None:
        config = spec.config
        self.spec = spec
        self._divisor_notes: list[str] = []
        self.device = torch.device("cuda" if spec.on_gpu else "cpu")
        sample = tensors(spec.probe(), torch.device("cpu"))
        self._build_and_trace(build, half or HalfPrecisionOverride(), sample)
        self.description = self._traced.description
        self._notes: list[str] = []
        if spec.unround_constants and spec.guide and spec.guide.constants:
            self._notes = unround(self._unnamed(), spec.guide.constants)
        self.data_on_device = spec.data_on_device
        self._user_tf32 = tf32_in_use()
        # A GPU gains from channels-last only with its tensor cores, and else pays for transposes.
        gains = not spec.on_gpu or config.tf32 or config.precision == "bfloat16"
        ranks = {members(sample.inputs)[i].ndim for i in self._hooked.layout.channels_first}
        if gains and ranks == {4} and config.dtype == "float32":
            self._try_channels_last(sample)
        if spec.on_gpu:
            self._move_to_gpu()
        for name in self.description.unused:
            self.model.get_parameter(name).requires_grad_(False)  # DDP would wait for them.
        weights = self._traced.weights
        self.statistics = {n: w.tensors[0] for n, w in weights.items() if n.endswith(STATISTICS)}
        self._builder = recipe_builder(spec, self.model, self._traced)
        self.parameters = self._builder.parameters
        self.recipe = self._builder.recipe
        self.updater = self._builder.updater
        self._hooks = self._builder.hooks
        self.execution = Execution("eager")
        self._sparse_tables: set[Tensor] = set()
        if self._step_advice:
            self._builder.skip_training_step(self._step_advice)
        sample = tensors(spec.probe(), self.device)
        with first_use("loss.torch", config.precision, "It is called as loss(output, target)."):
            loss = self._builder.loss(self._hooked, sample)
            with collecting_warnings(self._traced.warnings):
                loss(self._traced.sample_outputs, sample)
        self.objective = Objective(self._hooked, self._traced, loss, self.device)
        self.objective.classifies = classifies(self.description.outputs, spec.data)
        self.observer = TorchObserver(self.objective, self.updater)
        self.weights = self.observer.weights
        self.set_weights = self.observer.set_weights
        self._has_gradient_hooks = any(any(gradient_hooks(each)) for each in self.parameters)
        if spec.defer_gradient_hooks:
            self.observer.defer_gradient_hooks(self.parameters)

    def info(self, *, with_spec: bool = False) -> ModelInfo:
        optimized = self.observer.optimizer_settings()
        left_out = [name for name in self._traced.trained if name not in optimized]
        half = self._hooked.half
        in_half = (n for n, w in self._traced.weights.items() if w.tensors[0] in half.parameters)
        keras = self.spec.keras_recipe
        # Keras's `train_step` can only clip each worker's own gradient.
        stands_for_step = self._hooks.changes_gradients and bool(keras and runs_train_step(keras))
        return ModelInfo(
            description=self.description,
            recipe=self.recipe,
            untrained=self.description.frozen + left_out + self._traced.unreached,
            averages_weights=any(each.options.get("use_ema") for each in optimized.values()),
            gradient_hooks=self._has_gradient_hooks or stands_for_step,
            low_precision=half.found,
            tf32=self._user_tf32,
            half_layers=sorted({name.rpartition("/")[0] for name in in_half}),
            warnings=self._traced.warnings,
            eval_undone=self._eval_undone,
            operations=self._traced.operations,
            run_notes=self._notes + self._divisor_notes,
        )

    def update(
        self, step: int, planned_rate: float, apply: Callable[[], None] | None = None
    ) -> float:
        """Applies the gradients, and returns the learning rate that it used."""
        for group in self.updater.optimizer.param_groups if self.recipe.follows_plan else ():
            group["lr"] = planned_rate
        return self.updater.update(step, apply)

    def before_backward(self, step: int) -> None:
        self._hooks.before_backward(self.updater.optimizer, step)

    def finalize(self) -> None:
        self.updater.finalize()

    @property
    def runs_hooks(self) -> bool:
        return bool(self._hooks.names)

    def clipped(self, gradients: Tensors) -> Tensors:
        if not self._hooks.changes_gradients or self._hooks.windows.size > 1:
            return gradients
        held = {parameter: parameter.grad for parameter in self.parameters}
        self.model.zero_grad()
        self.set_gradients(StepGradients(gradients))
        self._hooks.before_update(self.updater.optimizer)
        changed = self.gradients().dense
        for parameter, gradient in held.items():
            parameter.grad = gradient
        return changed

    def defer_clipping(self) -> None:
        self._hooks.deferred = True

    def update_at(self, rate: float, step: int, gradients: StepGradients | None) -> bool:
        if step == 1:
            self.updater = self.updater.without_schedule()
        for parameter in self.parameters:
            zeros = torch.zeros_like(parameter)
            parameter.grad = zeros.to_sparse(1) if parameter in self._sparse_tables else zeros
        if gradients:
            self.set_gradients(gradients)
        for group in self.updater.optimizer.param_groups:
            group["lr"] = rate
        try:
            self.updater.update(step)
        except ArithmeticError:  # It divides by its rate.
            return False
        return set(self.updater.rates()) == {rate}

    def restart_optimizer(self) -> None:
        """Replaces the optimizer that `update` steps. The observer goes on reading the first."""
        self._sparse_tables |= {
            p for p in self.parameters if p.grad is not None and p.grad.is_sparse
        }
        self.model.zero_grad()
        self.updater = self._builder.new_updater()

    def gradients(self) -> StepGradients:
        def dense(parameter: Tensor) -> Tensor:
            gradient = parameter.grad
            return torch.zeros_like(parameter) if gradient is None else gradient.to_dense()

        found = {name: weight.trained[0].grad for name, weight in self._traced.trained.items()}
        sparse = {name: to_rows(g) for name, g in found.items() if g is not None and g.is_sparse}
        return StepGradients(self._traced.read_trained(dense), sparse)

    def set_gradients(self, gradients: StepGradients) -> None:
        """Writes each `.grad`. A sparse one stays sparse, since some optimizers take no other."""
        for name, value in gradients.dense.items():
            weight = self._traced.trained[name]
            parameter = weight.trained[0]
            if parameter.grad is None and not value.any():
                continue  # The optimizer skips it, as Keras's does.
            if not gradient_of(parameter).is_sparse:
                weight.write(value, gradient_of)
            elif name in gradients.sparse:
                parameter.grad = from_rows([gradients.sparse[name]], parameter)
            else:
                parameter.grad = parameter.new_tensor(value).reshape_as(parameter).to_sparse(1)

    def state(self, step: int) -> TrainingState:
        slots = self.updater.neutral_state()
        native = {_NATIVE + name: to_array(tensor) for name, tensor in self._unnamed().items()}
        native |= self.updater.native_state()
        return TrainingState(step, self.weights(), slots, self.updater.kind, native)

    def restore(self, state: TrainingState) -> None:
        planned = self.spec.plan.rate(state.step) if self.recipe.follows_plan else None
        self.updater.restore(state, planned)
        self.model.zero_grad()
        self.set_unnamed(state.native)

    def planned_rates(self, steps: int) -> np.ndarray:
        if self.recipe.follows_plan:
            return self.spec.plan.rates(steps)[None]
        return self._builder.new_updater().consume_schedule(steps)

    def evaluate(self, batch: HostBatch) -> EvalMetrics:
        examples, noise = from_host(batch, self.device)
        with self._hooked.evaluating():
            found = self.objective.compute(examples, noise, training=False)
            loss, penalty, correct = self.objective.metrics(found, examples).tolist()
        squared_error = 0.0
        if regresses(self.description.outputs, self.spec.data):
            outputs = self._traced.in_keras_order(found.returned)["output"]
            squared_error = float((outputs.flatten() - examples.targets.flatten()).square().mean())
        return EvalMetrics(loss, penalty, correct, squared_error)

    @cached_property
    def divisor(self) -> Divisor | None:
        """Found at first use, since it takes the run's initial weights: zeros would hide it."""
        declared = DeclaredDivisors()
        if self.spec.plan.splits_batches:
            with declared:
                self.evaluate(HostBatch(self.spec.probe(), []))
        divisor, self._divisor_notes = self.spec.find_divisor(self, self.recipe, declared.found)
        return divisor

    def set_unnamed(self, native: Tensors) -> list[str]:
        named = {tensor for weight in self._traced.weights.values() for tensor in weight.tensors}
        unnamed = self._unnamed()
        sums = [w for w in self._traced.weights.values() if w.join == "sum" and len(w.tensors) > 1]
        totals = [weight.read() for weight in sums]
        unset = []
        for name, tensor in unnamed.items():
            if _NATIVE + name in native:
                assign(unnamed, name, native[_NATIVE + name])
            elif tensor not in named and tensor.is_floating_point():
                unset.append(name)
        for weight, total in zip(sums, totals, strict=True):
            # A checkpoint's terms are not those of the averaged weights that a run ends with.
            if not np.array_equal(weight.read(), total):
                weight.write(total)
        return unset

    def export(self, folder: Path) -> None:
        state = {name: t.cpu().contiguous() for name, t in self.model.state_dict().items()}
        with replacing(folder / "state_dict.pt") as scratch:
            torch.save(state, scratch)

    @contextmanager
    def profiled(self, trace: Path) -> Iterator[None]:
        with torch.profiler.profile() as profile:
            yield
        with replacing(trace) as scratch:
            profile.export_chrome_trace(str(scratch))

    def peak_device_bytes(self) -> int | None:
        return torch.cuda.max_memory_allocated() if self.spec.on_gpu else None

    def _unnamed(self) -> dict[str, Tensor]:
        """The model's tensors that the neutral form lacks, or holds only as terms of a sum."""
        weights = self._traced.weights.values()
        exact = {t for w in weights if w.join != "sum" or len(w.tensors) == 1 for t in w.tensors}
        every = [*self.model.named_parameters(), *self.model.named_buffers()]
        return {name: tensor for name, tensor in every if tensor not in exact}

    def _build_and_trace(
        self,
        build: Callable[[ReplicaSpec], nn.Module],
        half: HalfPrecisionOverride,
        sample: Examples,
    ) -> None:
        config = self.spec.config
        with half.watch_autocast():
            self.model = model = build(self.spec)
            half.record_weights(model)
            model.to("cpu", torch.get_default_dtype())
            # A `Trainer` leaves each module's mode as it is, and a script has set them itself.
            has_trainer = config.framework == "lightning" or lightning_base(model)
            self._hooked = hooked = HookedModel(
                model,
                half=half,
                autocast=config.precision == "bfloat16",
                disable_fused_dropout=self.spec.disable_fused_dropout,
                calls_train=not (has_trainer or config.script.torch),
            )
            self._eval_undone = _call_train(model) if hooked.calls_train else []
            self._step_advice = choose_call(self.spec, hooked, sample)
            with first_call(self.spec, hooked, sample):
                self._traced = trace_paired(hooked, sample, config.model, self.spec.guide)

    def _try_channels_last(self, sample: Examples) -> None:
        """Makes convolutions faster, unless the model calls `view` on their output and fails."""
        self._hooked.memory_format = torch.channels_last
        try:
            self.model.to(memory_format=torch.channels_last)
            with self._hooked.evaluating(), self._hooked.op_overrides():
                self._hooked.run(self._hooked.model_inputs(sample.inputs), sample)
        except RuntimeError:
            self._hooked.memory_format = torch.contiguous_format
            for parameter in self.model.parameters():
                parameter.data = parameter.data.clone(memory_format=torch.contiguous_format)

    def _move_to_gpu(self) -> None:
        # `to` alone would replace the buffers that the trace refers to.
        for buffer in self.model.buffers():
            buffer.data = buffer.data.to(self.device)
        self.model.to(self.device)
        self._traced = self._traced.on(self.device)
        set_tf32(self.spec.config.tf32)


def _call_train(model: nn.Module) -> list[str]:
    """Calls `model.train()`. Returns the outermost submodules that this took out of `eval()`."""
    before = {name: module.training for name, module in model.named_modules()}
    model.train()
    changed = [name for name, module in model.named_modules() if module.training > before[name]]
    return [name for name in changed if name and name.rpartition(".")[0] not in changed]
