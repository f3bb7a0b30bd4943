"""Losses for `torch_models.py`, with and without faults."""

import torch
from torch import nn
from torch.nn import functional

CLASS_WEIGHTS = [1.0, 3.0, 0.5]


def weighted_entropy():
    return nn.CrossEntropyLoss(weight=torch.tensor(CLASS_WEIGHTS))


def each_entropy():
    return nn.CrossEntropyLoss(reduction="none")


def each_weighted_entropy():
    return nn.CrossEntropyLoss(torch.tensor(CLASS_WEIGHTS), reduction="none")


def weighted_as_in_keras():
    return lambda out, y, w: (functional.cross_entropy(out, y, reduction="none") * w).mean()


def each_squared_error():
    return nn.MSELoss(reduction="none")


def squared_error():
    return nn.MSELoss()


def both_losses(weight=0.3):
    return lambda out, y: (
        functional.cross_entropy(out[0], y[0]) + weight * functional.mse_loss(out[1], y[1])
    )


def both_losses_unweighted():
    return both_losses(1)


def token_entropy(ignored=0):
    return lambda out, y: functional.cross_entropy(
        out.flatten(0, 1), y.flatten(), ignore_index=ignored
    )


def entropy_with_padding():
    return token_entropy(-100)


def masked_by_hand():
    def loss(out, y):
        counted = y != 0
        return (
            functional.cross_entropy(out.mT, y, reduction="none") * counted
        ).sum() / counted.sum()

    return loss


def pixel_entropy():
    return nn.CrossEntropyLoss(ignore_index=255)


def vae_loss(beta=1):
    def loss(outputs, x):
        decoded, mean, log_variance = outputs
        divergence = -0.5 * (1 + log_variance - mean**2 - log_variance.exp()).mean()
        return functional.mse_loss(decoded, x) + beta * divergence

    return loss


def half_the_divergence():
    return vae_loss(0.5)


def confidence_penalty(weight=0.1):
    return lambda out, y: functional.cross_entropy(out, y) + weight * out.square().mean()


def plain_entropy():
    return confidence_penalty(0)
