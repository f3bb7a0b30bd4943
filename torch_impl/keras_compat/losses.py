"""Keras's losses. Each gives a value for each sample or step, which `reduce_loss` combines."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_impl.keras_compat.layers import divide_no_nan, with_mask

EPSILON = 1e-7


def reduce_loss(
    values: Tensor,
    output: Tensor,
    weights: Tensor | None = None,
    reduction: str | None = "sum_over_batch_size",
) -> Tensor:
    """Weighs and averages as Keras does: by the number of values that no mask hides."""
    masks = [each.mask for each in (values, output) if hasattr(each, "mask")]
    kept = torch.ones_like(values)
    for mask in masks:
        kept = kept * mask
    factors = kept
    if weights is not None and values.ndim:
        factors = kept * weights.reshape(
            *weights.shape[: values.ndim], *[1] * (values.ndim - weights.ndim)
        )
    elif weights is not None:
        factors = weights.mean()
    total = (values * factors).sum()
    if reduction in ("sum", "none", None):
        return total
    return divide_no_nan(total, (factors if reduction == "mean_with_sample_weight" else kept).sum())


def _like(target: Tensor, output: Tensor) -> Tensor:
    """Keras takes (N,) for (N, 1), where PyTorch would broadcast them to (N, N)."""
    return target.to(output.dtype).reshape_as(output)


def _last_mean(values: Tensor, axis: int = -1) -> Tensor:
    return values.mean(axis) if values.ndim > 1 else values


def _clipped(probabilities: Tensor) -> Tensor:
    return probabilities.clamp(EPSILON, 1 - EPSILON)


def _logits_of(output: Tensor, from_logits: bool) -> Tensor | None:
    return getattr(output, "logits", output if from_logits else None)


def _normalized(output: Tensor, from_logits: bool, axis: int) -> Tensor:
    return _clipped(output.softmax(axis) if from_logits else output / output.sum(axis, True))


def sparse_categorical_crossentropy(
    output: Tensor,
    target: Tensor,
    from_logits: bool = False,
    ignore_class: int | None = None,
    axis: int = -1,
    label_smoothing: float = 0.0,
) -> Tensor:
    # Keras loses a softmax's logits as it masks the ignored class.
    logits = _logits_of(output if ignore_class is None else output.view_as(output), from_logits)
    logits = (_clipped(output).log() if logits is None else logits).movedim(axis, -1)
    labels = target.long().reshape(logits.shape[:-1])
    ignored = -100 if ignore_class is None else ignore_class
    values = F.cross_entropy(
        logits.flatten(0, -2), labels.flatten(), ignore_index=ignored, reduction="none"
    ).view_as(labels)
    if label_smoothing:
        logs = output.log_softmax(axis) if from_logits else _normalized(output, False, axis).log()
        values = values.lerp(-logs.mean(axis), label_smoothing)
    return values if ignore_class is None else with_mask(values, labels != ignore_class)


def categorical_crossentropy(
    output: Tensor,
    target: Tensor,
    from_logits: bool = False,
    label_smoothing: float = 0.0,
    axis: int = -1,
) -> Tensor:
    target = _like(target, output) * (1 - label_smoothing) + label_smoothing / output.shape[axis]
    logits = _logits_of(output, from_logits)
    logs = _normalized(output, False, axis).log() if logits is None else logits.log_softmax(axis)
    return -(target * logs).sum(axis)


def binary_terms(output: Tensor, target: Tensor, from_logits: bool = False) -> Tensor:
    """The binary cross-entropy of each value."""
    target = _like(target, output)
    if (logits := _logits_of(output, from_logits)) is not None:
        return F.binary_cross_entropy_with_logits(logits, target, reduction="none")
    return -target * _clipped(output).log() - (1 - target) * (1 - _clipped(output)).log()


def binary_crossentropy(
    output: Tensor,
    target: Tensor,
    from_logits: bool = False,
    label_smoothing: float = 0.0,
    axis: int = -1,
) -> Tensor:
    target = _like(target, output) * (1 - label_smoothing) + label_smoothing / 2
    return _last_mean(binary_terms(output, target, from_logits), axis)


def binary_focal_crossentropy(
    output: Tensor,
    target: Tensor,
    apply_class_balancing: bool = False,
    alpha: float = 0.25,
    gamma: float = 2.0,
    from_logits: bool = False,
    label_smoothing: float = 0.0,
    axis: int = -1,
) -> Tensor:
    target = _like(target, output) * (1 - label_smoothing) + label_smoothing / 2
    chance = output.sigmoid() if from_logits else output
    right = target * chance + (1 - target) * (1 - chance)
    values = (1 - right) ** gamma * binary_terms(output, target, from_logits)
    if apply_class_balancing:
        values = values * (target * alpha + (1 - target) * (1 - alpha))
    return _last_mean(values, axis)


def categorical_focal_crossentropy(
    output: Tensor,
    target: Tensor,
    alpha: float | Sequence[float] = 0.25,
    gamma: float = 2.0,
    from_logits: bool = False,
    label_smoothing: float = 0.0,
    axis: int = -1,
) -> Tensor:
    target = _like(target, output) * (1 - label_smoothing) + label_smoothing / output.shape[axis]
    chance = _normalized(output, from_logits, axis)
    values = -target * chance.log() * (1 - chance) ** gamma
    return (values.movedim(axis, -1) * output.new_tensor(alpha)).sum(-1)


def sparse_categorical_focal_crossentropy(
    output: Tensor,
    target: Tensor,
    alpha: float | Sequence[float] = 0.25,
    gamma: float = 2.0,
    from_logits: bool = False,
    ignore_class: int | None = None,
    axis: int = -1,
) -> Tensor:
    output = output.movedim(axis, -1)
    labels = target.long().reshape(output.shape[:-1])
    kept = labels != (-100 if ignore_class is None else ignore_class)
    one_hot = F.one_hot(labels * kept, output.shape[-1])
    return with_mask(
        categorical_focal_crossentropy(output, one_hot, alpha, gamma, from_logits), kept
    )


def categorical_generalized_cross_entropy(output: Tensor, target: Tensor, q: float) -> Tensor:
    labels = target.long().reshape(*output.shape[:-1], 1)
    return (1 - output.gather(-1, labels).squeeze(-1) ** q) / q


def mean_squared_error(output: Tensor, target: Tensor) -> Tensor:
    return _last_mean((output - _like(target, output)).square())


def mean_absolute_error(output: Tensor, target: Tensor) -> Tensor:
    return _last_mean((output - _like(target, output)).abs())


def mean_absolute_percentage_error(output: Tensor, target: Tensor) -> Tensor:
    target = _like(target, output)
    return 100 * _last_mean(((output - target) / target.abs().clamp(min=EPSILON)).abs())


def mean_squared_logarithmic_error(output: Tensor, target: Tensor) -> Tensor:
    logs = [each.clamp(min=EPSILON).log1p() for each in (output, _like(target, output))]
    return mean_squared_error(*logs)


def huber(output: Tensor, target: Tensor, delta: float = 1.0) -> Tensor:
    return _last_mean(F.huber_loss(output, _like(target, output), "none", delta))


def log_cosh(output: Tensor, target: Tensor) -> Tensor:
    error = output - _like(target, output)
    return _last_mean(torch.logaddexp(error, -error) - math.log(2))


def poisson(output: Tensor, target: Tensor) -> Tensor:
    return _last_mean(output - _like(target, output) * (output + EPSILON).log())


def kl_divergence(output: Tensor, target: Tensor) -> Tensor:
    target = _like(target, output).clamp(EPSILON, 1)
    return (target * (target / output.clamp(EPSILON, 1)).log()).sum(-1)


def cosine_similarity(output: Tensor, target: Tensor, axis: int = -1) -> Tensor:
    units = [F.normalize(each, dim=axis, eps=EPSILON) for each in (output, _like(target, output))]
    return -(units[0] * units[1]).sum(axis)


def _margins(output: Tensor, target: Tensor) -> Tensor:
    target = _like(target, output)
    signs = 2 * target - 1 if ((target == 0) | (target == 1)).all() else target
    return (1 - signs * output).clamp(min=0)


def hinge(output: Tensor, target: Tensor) -> Tensor:
    return _last_mean(_margins(output, target))


def squared_hinge(output: Tensor, target: Tensor) -> Tensor:
    return _last_mean(_margins(output, target).square())


def categorical_hinge(output: Tensor, target: Tensor) -> Tensor:
    target = _like(target, output)
    return (((1 - target) * output).amax(-1) - (target * output).sum(-1) + 1).clamp(min=0)


def dice(output: Tensor, target: Tensor, axis: list[int] | int | None = None) -> Tensor:
    target = _like(target, output)
    return 1 - 2 * (target * output).sum(axis) / ((target + output).sum(axis) + EPSILON)


def tversky(
    output: Tensor,
    target: Tensor,
    alpha: float = 0.5,
    beta: float = 0.5,
    axis: list[int] | int | None = None,
) -> Tensor:
    target = _like(target, output)
    hits = (target * output).sum(axis)
    misses = (alpha * (1 - target) * output + beta * target * (1 - output)).sum(axis)
    return 1 - hits / (hits + misses + EPSILON)


def ctc(output: Tensor, target: Tensor) -> Tensor:
    """Label 0 is both the blank and the padding."""
    logs = output.log_softmax(-1).transpose(0, 1)
    steps = torch.full((len(output),), output.shape[1])
    return F.ctc_loss(logs, target.long(), steps, (target != 0).sum(-1), reduction="none")


def circle(
    output: Tensor,
    target: Tensor,
    remove_diagonal: bool = True,
    gamma: float = 80.0,
    margin: float = 0.4,
) -> Tensor:
    distances = (1 - output @ output.T).clamp(min=0)
    alike = target.view(-1, 1) == target.view(1, -1)
    positive = alike.clone().fill_diagonal_(False) if remove_diagonal else alike
    pulls = gamma * (margin + distances) * (distances - margin)
    pushes = gamma * (1 + margin - distances).clamp(min=0) * (1 - margin - distances)
    lowest = torch.finfo(output.dtype).min / 4  # With -inf, a row without pairs would give NaN.
    values = F.softplus(
        pulls.masked_fill(~positive, lowest).logsumexp(1)
        + pushes.masked_fill(alike, lowest).logsumexp(1)
    )
    return with_mask(values, values > 0)
