"""Factories for the tests of optimizers. Each imports its framework, since a worker has one."""

from functools import partial

AVERAGED = {"use_ema": True, "ema_momentum": 0.8}
ALWAYS_OVERWRITING = {"use_ema": True, "ema_overwrite_frequency": 1}
EVERYTHING = AVERAGED | {
    "ema_overwrite_frequency": 2,
    "gradient_accumulation_steps": 2,
    "weight_decay": 0.1,
    "global_clipnorm": 0.5,
}


def in_keras(name, **options):
    import keras

    return getattr(keras.optimizers, name)(**{"learning_rate": 0.01} | options)


def ours(name, model, **options):
    from torch_impl import optimizers

    return getattr(optimizers, name)(model.parameters(), 0.01, **options)


def native(name, model, **options):
    import torch

    return getattr(torch.optim, name)(model.parameters(), 0.01, **options)


def compiled(name, **options):
    import judged_keras

    return judged_keras.compiled(in_keras(name, **options))


def compiled_with_everything():
    """A schedule that falls at each step shows which steps it counts."""
    from keras.optimizers.schedules import ExponentialDecay

    return compiled("Nadam", learning_rate=ExponentialDecay(0.05, 1, 0.7), **EVERYTHING)


compiled_adamax = partial(compiled, "Adamax")

keras_adamax = partial(in_keras, "Adamax", epsilon=1e-3)  # Large enough for its place to show.
keras_nadam = partial(in_keras, "Nadam")
keras_adagrad = partial(in_keras, "Adagrad")
keras_averaged = partial(in_keras, "Adamax", **AVERAGED)
keras_overwriting = partial(keras_averaged, ema_overwrite_frequency=2)
keras_always_overwriting = partial(in_keras, "Adam", **ALWAYS_OVERWRITING)
keras_everything = partial(in_keras, "Nadam", **EVERYTHING)

our_adamax = partial(ours, "Adamax")
our_averaged = partial(ours, "Adamax", **AVERAGED)
our_slower_average = partial(our_averaged, ema_momentum=0.9)
our_always_overwriting = partial(ours, "Adam", **ALWAYS_OVERWRITING)
our_everything = partial(ours, "Nadam", **EVERYTHING)

native_adamax = partial(native, "Adamax", eps=1e-3)
native_nadam = partial(native, "NAdam")
native_nadam_as_keras = partial(native_nadam, eps=1e-7, momentum_decay=1)
native_adagrad = partial(native, "Adagrad")
