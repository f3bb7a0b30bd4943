"""Lifts the loss and the targets out of a PyTorch script's loop."""

from collections.abc import Sequence
from contextlib import suppress

import torch
from torch import Tensor

from torch_impl.compat import tensors_in
from torch_impl.script.calls import Call, sources_of
from torch_impl.script.operations import is_loss, to_numpy
from twinrun.shared.model.description import Tensors
from twinrun.shared.script.tape import Losses, Program, UnsupportedLossError

_RTOL = 1e-3


class LiftedLosses:
    """The loss of training, and the term of it that the first evaluation computes."""

    def __init__(self) -> None:
        self.training = Losses()
        self.forms: list[tuple[tuple[int, ...], torch.dtype]] = []
        """Of each target: its shape behind the first axis, and its dtype."""
        self.terms: dict[bool, Program] = {}
        """By whether it is training's, the call of a loss function, if there is just one."""
        self._full_size = 0

    def trained(self, call: Call, losses: Sequence[Tensor], *, verify: bool) -> Tensors:
        """Returns the targets. With `verify`, requires the program to give what the script got."""
        assert call.tape
        self._full_size = max(self._full_size, call.size)
        known = self.training.constants
        program, targets = call.tape.program(losses, call.size, self._full_size, known)
        if not any(isinstance(name, int) for name in program.sources.values()):
            raise UnsupportedLossError("its loss does not come from what its model returns")
        if verify and not _reproduces(program, call, targets, losses):
            raise UnsupportedLossError(
                "its loss is random, or is not made of PyTorch's own operations alone"
            )
        if verify:
            self._note_term(call, training=True)
        self.training.add(program)
        self.forms = [(tuple(each.shape[1:]), each.dtype) for each in targets]
        return by_sample(targets, call.size)

    def training_loss_of(self, call: Call, targets: list[Tensor]) -> Tensor | None:
        """The loss that training would give an evaluation's batch, if it can be computed."""
        programs = self.training.for_batch(call.size, is_update=False)
        sources = sources_of(call.modules, call.outputs)
        if not programs or len(targets) != len(self.forms):
            return None
        ((program, _, factor),) = programs
        # The outputs may have other shapes in eval mode, or lack what the loss takes of them.
        with torch.no_grad(), suppress(KeyError, IndexError, RuntimeError, ValueError):
            copies = [each.clone() for each in targets]
            losses = program(lambda name: sources[name].clone(), copies, Tensor.clone)
            return factor * total_of(losses)
        return None

    def evaluated(self, call: Call) -> list[Tensor]:
        """The targets of an evaluation, if it has any like those of training."""
        assert call.tape
        try:
            _, found = call.tape.program(call.tape.results_of(bool), call.size, self._full_size)
            self._note_term(call, training=False)
        except UnsupportedLossError:
            return []
        fitting = [each for each in found if (each.shape[1:], each.dtype) in self.forms]
        return fitting[:1] if len(self.forms) == 1 else []

    def _note_term(self, call: Call, *, training: bool) -> None:
        assert call.tape
        results = call.tape.results_of(is_loss)
        if training not in self.terms and len(results) == 1:
            known = self.training.constants
            program, targets = call.tape.program(results, call.size, self._full_size, known)
            if len(targets) == 1:
                self.terms[training] = program


def total_of(losses: Sequence[Tensor]) -> Tensor:
    return torch.stack([each.sum() for each in losses]).sum()


def by_sample(targets: list[Tensor], size: int) -> Tensors:
    rows = (each if len(each) == size else each.unflatten(0, (size, -1)) for each in targets)
    return {f"target {at}": to_numpy(each).copy() for at, each in enumerate(rows)}


def _reproduces(
    program: Program, call: Call, targets: list[Tensor], losses: Sequence[Tensor]
) -> bool:
    """Whether it gives the script's loss, and its gradient by the model's outputs."""
    outputs = {at: x for at, x in enumerate(tensors_in(call.outputs)) if x.requires_grad}
    copies = {at: each.detach().requires_grad_() for at, each in outputs.items()}
    sources = sources_of(call.modules, call.outputs) | {at: x.clone() for at, x in copies.items()}
    with torch.enable_grad(), torch.autocast("cpu", enabled=False):
        repeated = program(sources.__getitem__, [each.clone() for each in targets], Tensor.clone)
    values = []
    for results, by in ((losses, outputs), (repeated, copies)):
        if not all(each.requires_grad for each in results):
            return False
        total = total_of(results)
        gradients = torch.autograd.grad(total, [*by.values()], retain_graph=True, allow_unused=True)
        values.append([total, *(each for each in gradients if each is not None)])
    rtol = 0.1 if call.autocast else _RTOL
    return len(values[0]) == len(values[1]) and all(
        not (one - other).abs().max() > rtol * one.abs().max()
        for one, other in zip(*values, strict=True)
    )
