"""PyTorch losses: the config's or Keras's, computed as in Keras, and a user's."""

import inspect
import itertools
import math
import warnings
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from torch_impl.inspect.calling import Conversion, target_conversions
from torch_impl.inspect.describe import TracedModel
from twinrun.shared.data.arrays import mapped, members, packed_like
from twinrun.shared.data.dataset import Dataset, Examples
from twinrun.shared.model.description import Output
from twinrun.shared.model.losses import with_targets
from twinrun.shared.model.recipe import LossSpec
from twinrun.shared.train.divisor import Divisor

Loss = Callable[[Any, Examples], Tensor]
"""Maps what the model returned, and its batch as it is stored, to a scalar."""
_MAX_COMBINATIONS = 10_000
_WEIGHT_PARAMETERS = ("sample_weight", "sample_weights", "weights", "w")


def specified_loss(terms: list[LossSpec], traced: TracedModel) -> Loss:
    def loss(returned: Any, examples: Examples) -> Tensor:
        outputs = traced.in_keras_order(returned)
        targets = members(examples.targets)
        weights = members(examples.weights) or [None]
        found = [
            _term(
                term,
                traced.description.output_named(term.output),
                outputs[term.output],
                targets[term.target],
                weights[term.target if len(weights) > 1 else 0],
            )
            for term in terms
        ]
        return (
            sum(found[1:], found[0])
            if found
            else examples.arrays[0].new_zeros((), dtype=torch.get_default_dtype())
        )

    return loss


def _term(
    term: LossSpec, output: Output, outputs: Tensor, targets: Tensor, weights: Tensor | None
) -> Tensor:
    values = _formula(term, output, outputs, targets, "mean" if weights is None else "none")
    if weights is not None:
        ignored = term.ignore_class
        count = values.numel() if ignored is None else (targets != ignored).sum().clamp(min=1)
        weights = weights.reshape(len(weights), -1, 1)
        values = (values.reshape(*weights.shape[:2], -1) * weights).sum() / count
    return values if term.weight == 1 else term.weight * values


def _formula(
    term: LossSpec, output: Output, outputs: Tensor, targets: Tensor, reduction: str
) -> Tensor:
    smoothing = term.label_smoothing
    are_labels = targets.numel() < outputs.numel()
    if term.name == "cross_entropy":
        logits = outputs.reshape(-1, outputs.shape[-1])
        return functional.cross_entropy(
            logits,
            targets.flatten().long() if are_labels else targets.reshape(logits.shape),
            ignore_index=-100 if term.ignore_class is None else term.ignore_class,
            reduction=reduction,
            label_smoothing=smoothing,
        )
    if are_labels:
        targets = functional.one_hot(targets.long(), outputs.shape[-1])
    targets = targets.to(outputs.dtype).reshape(outputs.shape)
    if term.name == "binary_cross_entropy":
        targets = targets * (1 - smoothing) + smoothing / 2
        if output.flow.ends_in("sigmoid"):
            return functional.binary_cross_entropy(outputs, targets, reduction=reduction)
        return functional.binary_cross_entropy_with_logits(outputs, targets, reduction=reduction)
    if term.name == "huber":
        return functional.huber_loss(outputs, targets, reduction, term.delta)
    distance = functional.mse_loss if term.name == "squared_error" else functional.l1_loss
    return distance(outputs, targets, reduction=reduction)


class UserLoss:
    """A user's `loss(output, target)`, given its targets in the form and layout that it expects."""

    def __init__(
        self,
        function: Callable[..., Tensor],
        data: Dataset,
        traced: TracedModel,
        prepare: Callable[[Any], Any],
        sample: Examples,
    ) -> None:
        """`prepare` lays out the inputs, which stand in for the targets of data that has none."""
        self.function = function
        self._prepare = prepare
        self._applies_weights = True
        self._parameters = _positional_parameters(function)
        outputs = dict.fromkeys(range(len(members(sample.targets))))
        outputs |= {index: each for each, index in with_targets(traced.returned_outputs, data)}
        # A loss may move the target's axes itself. It is lowest where the two are aligned.
        drawn = mapped(
            partial(_drawn_like, torch.Generator().manual_seed(0)), traced.sample_outputs
        )
        perfect = []
        options = []
        for index, target in enumerate(members(sample.targets)):
            output = outputs[index]
            options.append(_options(target, output, traced, data))
            if output and target.is_floating_point() and options[-1][1][0] == 0:
                target = traced.in_keras_order(drawn)[output.name].reshape(target.shape)
            perfect.append(target)
        examples = Examples(sample.inputs, packed_like(sample.targets, perfect), sample.weights)

        def misfit(choice: tuple[tuple[int, Conversion], ...]) -> tuple[float, ...]:
            self._conversions = [conversion for _, conversion in choice]
            return _misfit(partial(self, drawn, examples), drawn, sum(rank for rank, _ in choice))

        self._conversions = [each for _, each in min(_combinations(options), key=misfit)]
        if data.class_weighted:
            with _WeightArguments() as arguments:
                misfit(tuple(enumerate(self._conversions)))
            self._applies_weights = not arguments.seen

    def __call__(self, returned: Any, examples: Examples) -> Tensor:
        pairs = zip(self._conversions, members(examples.targets), strict=True)
        targets = packed_like(examples.targets, (convert(each) for convert, each in pairs))
        weights = examples.weights
        arguments = [returned]
        if len(self._parameters) != 1:
            arguments.append(self._prepare(examples.inputs) if targets is None else targets)
        if weights is not None and self._takes_weights:
            return torch.mean(self.function(*arguments, weights))
        values = self.function(*arguments)
        if self._applies_weights and isinstance(weights, Tensor) and values.ndim:
            weights = weights.reshape(len(weights), -1, 1)
            values = values.reshape(*weights.shape[:2], -1) * weights
        return torch.mean(values)

    @property
    def _takes_weights(self) -> bool:
        third = self._parameters[2:3]
        return any(each.default is each.empty or each.name in _WEIGHT_PARAMETERS for each in third)


def _positional_parameters(function: Callable[..., Any]) -> list[inspect.Parameter]:
    try:
        signature = inspect.signature(
            function.forward if isinstance(function, nn.Module) else function
        )
    except (TypeError, ValueError):
        return []
    every = signature.parameters.values()
    return [
        each for each in every if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)
    ]


def _drawn_like(generator: torch.Generator, value: Any) -> Any:
    if not (isinstance(value, Tensor) and value.is_floating_point()):
        return value
    return torch.rand(value.shape, generator=generator).to(value)


def _options(
    target: Tensor, output: Output | None, traced: TracedModel, data: Dataset
) -> list[tuple[int, Conversion]]:
    """The forms of a target, each with a rank. One counts only if all of a lower rank raise."""
    options = list(enumerate(target_conversions(target, data.classes), 1))
    if not output or math.prod(output.shape) != target[0].numel():
        return [*options, (len(options) + 1, lambda y: y.movedim(-1, 1))]

    def laid_out(targets: Tensor) -> Tensor:
        return traced.from_keras_order(output.name, targets.to(torch.get_default_dtype()))

    if not traced.output_orders[output.name].is_identity:
        return [(0, options[0][1]), (0, laid_out), *options[1:]]
    if not target.is_floating_point():
        # A loader's targets keep their shape if the loss takes it, so that a broadcast shows.
        as_floats = [(-1, options[1][1])] * (data.kind == "loaded")
        return [*as_floats, (0, laid_out), *options]
    return [options[0], (2, laid_out), *((rank + 1, each) for rank, each in options[1:])]


def _combinations(options: list[list[Any]]) -> Iterable[tuple[Any, ...]]:
    """A form for each target. Of too many, those in which one target at most has a later form."""
    if math.prod(map(len, options)) <= _MAX_COMBINATIONS:
        return itertools.product(*options)
    first = [each[0] for each in options]
    return ((*first[:at], x, *first[at + 1 :]) for at, each in enumerate(options) for x in each)


def _misfit(loss: Callable[[], Tensor], outputs: Any, rank: int) -> tuple[float, ...]:
    """Orders forms by rank, then by the largest tensor, which betrays a broadcast, then by loss."""
    try:
        with warnings.catch_warnings(action="ignore"), _LargestTensor() as largest:
            value = float(loss())
    except (RuntimeError, ValueError, IndexError, AssertionError):
        return (math.inf,)
    sizes = (each.numel() for each in members(outputs) if isinstance(each, Tensor))
    return rank, max(largest.values, *sizes), value


class _LargestTensor(TorchFunctionMode):
    """Records the number of values in the largest result of any operation."""

    values = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        self.values = max(self.values, result.numel() if isinstance(result, Tensor) else 0)
        return result


class _WeightArguments(TorchFunctionMode):
    """Records whether a PyTorch loss function is given weights of its own."""

    seen = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = kwargs or {}  # torch.nn.functional hands its optional arguments on by keyword.
        self.seen |= any(given.get(name) is not None for name in ("weight", "pos_weight"))
        return func(*args, **given)


class DeclaredDivisors(TorchFunctionMode):
    """Records what each call of a cross-entropy divides by: its `weight` and `ignore_index`."""

    def __init__(self) -> None:
        super().__init__()
        self.found: list[Divisor] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (functional.cross_entropy, functional.nll_loss):
            given = inspect.signature(func).bind(*args, **kwargs or {}).arguments
            weights = () if given.get("weight") is None else tuple(given["weight"].tolist())
            self.found.append(
                Divisor(ignored=given.get("ignore_index", -100), class_weights=weights)
            )
        return func(*args, **kwargs or {})
