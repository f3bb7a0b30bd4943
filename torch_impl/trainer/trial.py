"""Tries a `LightningModule`'s hooks before training: whether they can be run, and how they clip."""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from torch_impl.inspect.calling import UnsupportedStepError
from torch_impl.trainer.hooks import TrainerHooks, parameters_of
from twinrun.shared.model.factories import users_traceback
from twinrun.shared.model.optimizer import Clip

_MAX_TOUCHED_VALUES = 10**8
_MIN_CALLS = 20
_MAX_CALLS = 1000
_HUGE = 2.0**40


def why_not_run(hooks: TrainerHooks, name: str, optimizer: Optimizer) -> str:
    """Empty if the hook runs, and changes nothing but gradients and trained weights.

    Any other state would be in no checkpoint, and could change training after the checked steps.
    """
    model = hooks.model
    steps = _steps_to_try(hooks) if name == "on_train_batch_end" else [1]
    with _undone(hooks, optimizer):
        for parameter in (each for each in model.parameters() if each.requires_grad):
            parameter.detach().mul_(2).add_(1)  # So that a running copy of it moves.
            parameter.grad = _uneven(parameter)
        fixed = [*model.buffers(), *(p for p in model.parameters() if not p.requires_grad)]
        values = [each.clone() for each in fixed]
        before = _attributes(hooks, optimizer)
        for step in steps:
            try:
                hooks.call(name, optimizer, step)
            except UnsupportedStepError as error:
                return f"twinrun cannot run it, since {error}."
            except Exception as error:
                return f"It failed ({users_traceback(error).splitlines()[-1][:300]})."
            after = _attributes(hooks, optimizer)
            if changed := [key for key in before | after if before.get(key) != after.get(key)]:
                return f"twinrun cannot run it, since it changes {changed[0]}."
        if not all(map(torch.equal, fixed, values)):
            return "twinrun cannot run it, since it changes a buffer or a frozen weight."
    return ""


def measured_clip(hooks: TrainerHooks, optimizer: Optimizer) -> tuple[Clip | None, bool]:
    """Which of Keras's clips the hooks apply to huge gradients, and whether they change them."""
    trained = [each for each in parameters_of(optimizer) if each.requires_grad]
    if not (trained and hooks.sees_gradients):
        return None, False
    given = [_HUGE * _uneven(each) for each in trained]
    with _undone(hooks, optimizer):
        for parameter, gradient in zip(trained, given, strict=True):
            parameter.grad = gradient.clone()
        hooks.before_update(optimizer)
        made = [torch.zeros_like(p) if p.grad is None else p.grad for p in trained]
    if all(map(torch.equal, given, made)):
        return None, False
    norm = torch.nn.utils.get_total_norm
    total = norm(given)
    limits_and_shapes = {
        "global_clipnorm": (norm(made), (each / total for each in given)),
        "clipnorm": (norm(made[0]), (each / norm(each) for each in given)),
        "clipvalue": (made[0].abs().max(), (each.sign() for each in given)),
    }
    digits = 10 if made[0].dtype == torch.float64 else 5
    for how, (limit, shapes) in limits_and_shapes.items():
        pairs = zip(made, shapes, strict=True)
        fits = all(torch.allclose(one, limit * shape, rtol=1e-4, atol=0) for one, shape in pairs)
        if fits and 0 < limit < _HUGE**0.5:  # A larger one is a mere factor.
            return (how, float(f"{limit:.{digits}g}")), True
    return None, True


def _steps_to_try(hooks: TrainerHooks) -> list[int]:
    """An epoch's steps, as far as they are affordable, and its last."""
    values = sum(each.numel() for each in hooks.model.parameters())
    calls = min(max(_MAX_TOUCHED_VALUES // values, _MIN_CALLS), _MAX_CALLS)
    last = hooks.windows.steps_per_epoch
    return [*range(1, min(last, calls)), last]


def _uneven(like: Tensor) -> Tensor:
    """Values of both signs and of sizes from 1 to 2."""
    sizes = torch.linspace(1, 2, like.numel(), dtype=like.dtype, device=like.device)
    sizes[1::2] *= -1
    return torch.empty_like(like).copy_(sizes.reshape(like.shape))


def _attributes(hooks: TrainerHooks, optimizer: Optimizer) -> dict[str, Any]:
    """What the modules and the optimizer's groups hold, in a form that can be compared."""

    def summary(value: Any) -> Any:
        if isinstance(value, Tensor):
            small = value.numel() == 1 and not value.requires_grad
            return id(value), value.requires_grad, repr(value.item()) if small else None
        if isinstance(value, dict):
            return {key: summary(each) for key, each in value.items()}
        if isinstance(value, bool | int | float | str):
            return repr(value)
        return id(value), len(value) if isinstance(value, list | set | deque) else None

    found = {
        f"self.{path}{'.' * bool(path)}{key}": summary(value)
        for path, module in hooks.model.named_modules()
        for key, value in vars(module).items()
    }
    groups = enumerate(optimizer.param_groups)
    return found | {f"param_groups[{n}][{k!r}]": summary(g[k]) for n, g in groups for k in g}


@contextmanager
def _undone(hooks: TrainerHooks, optimizer: Optimizer) -> Iterator[None]:
    model = hooks.model
    holders = [*map(vars, model.modules()), *optimizer.param_groups]
    held = [dict(each) for each in holders]
    tensors = [*model.parameters(), *model.buffers()]
    saved = [(each.detach().clone(), each.requires_grad) for each in tensors]
    try:
        yield
    finally:
        for holder, before in zip(holders, held, strict=True):
            holder.clear()
            holder.update(before)
        for tensor, (value, trains) in zip(tensors, saved, strict=True):
            tensor.detach().copy_(value)
            tensor.requires_grad_(trains)
        model.zero_grad()
