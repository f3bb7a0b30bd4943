"""Every private name of PyTorch that twinrun uses. A missing one raises `ImportError`.

The public `torch_impl.optimizers` imports this file, so it imports only PyTorch, and a name that
may well go is looked up when it is used.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from inspect import signature
from operator import attrgetter
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.utils import checkpoint

ContextFactory = Callable[[], AbstractContextManager[Any]]
GradientHook = Callable[[Tensor], Any]


def _require(owner: object, path: str) -> Any:
    try:
        return attrgetter(path)(owner)
    except AttributeError:
        raise ImportError(
            f"This needs PyTorch's private `{path}`, which PyTorch {torch.__version__} lacks. "
            "Install the version of PyTorch that it was written for, which is 2.14."
        ) from None


_FOREACH = (
    *("add", "add_", "sub_", "mul_", "div_", "addcmul", "addcmul_", "addcdiv_"),
    *("maximum_", "sqrt", "sqrt_", "rsqrt_", "copy_", "abs", "mul", "lerp_"),
)
foreach = SimpleNamespace(**{name: _require(torch, f"_foreach_{name}") for name in _FOREACH})
fused_adam_ = _require(torch, "_fused_adam_")
# The public `indices` and `values` refuse an uncoalesced tensor.
sparse_indices: Callable[[Tensor], Tensor] = _require(Tensor, "_indices")
sparse_values: Callable[[Tensor], Tensor] = _require(Tensor, "_values")
_tree_leaves = _require(torch, "utils._pytree.tree_leaves")
disable_torch_function: ContextFactory = _require(torch, "_C.DisableTorchFunction")
SET_GRAD_ENABLED: str = _require(torch, "_C._set_grad_enabled").__name__
"""The function that a `TorchFunctionMode` sees called by `torch.no_grad`."""


def tensors_in(*values: Any) -> list[Tensor]:
    return [leaf for leaf in _tree_leaves(values) if isinstance(leaf, Tensor)]


def gradient_hooks(parameter: Tensor) -> list[dict[int, GradientHook]]:
    """The live dictionaries of `register_hook` and of `register_post_accumulate_grad_hook`."""
    names = "_backward_hooks", "_post_accumulate_grad_hooks"
    return [_require(parameter, name) or {} for name in names]


def has_step_pre_hooks(optimizer: torch.optim.Optimizer) -> bool:
    return bool(_require(optimizer, "_optimizer_step_pre_hooks"))


def conv_padding(module: nn.Module) -> list[list[int]]:
    """A convolution's padding before and after each axis, with `same` resolved."""
    sides = list(_require(module, "_reversed_padding_repeated_twice"))
    return [sides[start : start + 2] for start in range(0, len(sides), 2)][::-1]


def tcp_only(rpc_options: type) -> dict[str, Any]:
    """The arguments that limit a `TensorPipeRpcBackendOptions` to plain TCP."""
    accepted = SimpleNamespace(**signature(rpc_options).parameters)
    return {
        _require(accepted, "_transports").name: ["uv"],
        _require(accepted, "_channels").name: ["basic"],
    }


class AnyRankBatchNorm(nn.BatchNorm1d):
    """PyTorch's BatchNorm, for an input of any rank."""

    def __init__(self, num_features: int) -> None:
        _require(nn.BatchNorm1d, "_check_input_dim")
        super().__init__(num_features)

    def _check_input_dim(self, input: Tensor) -> None:
        pass


@contextmanager
def on_checkpoint(begin: Callable[[], ContextFactory]) -> Iterator[None]:
    """Calls `begin` as each block of activation checkpointing starts.

    The backward pass recomputes the block in the context that `begin` returned.
    """
    original = _require(checkpoint, "_checkpoint_impl")

    def replacement(function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        context = begin()
        has_run = False

        def block(*inputs: Any, **keywords: Any) -> Any:
            nonlocal has_run
            with context() if has_run else nullcontext():
                has_run = True
                return function(*inputs, **keywords)

        return original(block, *arguments, **options)

    with patch.object(checkpoint, "_checkpoint_impl", replacement):
        yield


def flattened(values: Any) -> tuple[list[Any], Callable[[list[Any]], Any]]:
    """The leaves of nested containers, and a function that nests others in their place."""
    pytree = _require(torch, "utils._pytree")
    leaves, structure = pytree.tree_flatten(values)
    return leaves, lambda others: pytree.tree_unflatten(others, structure)


def as_wrapped_by_scheduler(step: Any) -> Any:
    """Marks a replacement of `Optimizer.step`, or a scheduler would warn of it or wrap it."""
    step._wrapped_by_lr_sched = True
    return step


def observed_operators(on_call: Callable[..., None]) -> AbstractContextManager[Any]:
    """Gives `on_call` each ATen operator that runs, with its arguments, keywords and result."""
    base = _require(torch, "utils._python_dispatch.TorchDispatchMode")

    class Observer(base):  # type: ignore[misc,valid-type]
        def __torch_dispatch__(
            self, func: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            result = func(*args, **kwargs or {})
            self.on_call(func, args, kwargs or {}, result)
            return result

    observer = Observer()
    observer.on_call = on_call  # In a closure, it would live as long as the class.
    return observer
