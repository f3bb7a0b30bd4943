"""Activation checkpointing, whose blocks run a second time in the backward pass."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any
from unittest.mock import patch

from torch.utils import checkpoint


@contextmanager
def on_each_block(begin: Callable[[], Callable[[], AbstractContextManager[Any]]]) -> Iterator[None]:
    """Calls `begin` as a checkpointed block starts. It gives the context for running it again."""
    real = checkpoint._checkpoint_impl

    def noting(function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        context, has_run = begin(), False

        def block(*inputs: Any, **keywords: Any) -> Any:
            nonlocal has_run
            again, has_run = has_run, True
            with context() if again else nullcontext():
                return function(*inputs, **keywords)

        return real(block, *arguments, **options)

    with patch.object(checkpoint, "_checkpoint_impl", noting):
        yield
