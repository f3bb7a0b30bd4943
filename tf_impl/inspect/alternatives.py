"""The updates that Keras would make without its sparse gradients, or without its constraints.

A port that matches one of them has been shown to differ in just that.
"""

import itertools
from collections.abc import Iterator, Sequence

import keras
import numpy as np
import tensorflow as tf

from tf_impl.updater import Read, Updater, assign, neutral
from twinrun.shared.model.gradients import StepGradients
from twinrun.shared.parity.observer import Alternative


class Alternatives:
    """Uses the real optimizer and variables, and puts their values back."""

    def __init__(self, updater: Updater, read: Read) -> None:
        self._updater, self._read = updater, read
        self._strategy = tf.distribute.get_strategy()
        self._states: dict[tuple[bool, bool], Sequence[np.ndarray]] = {}

    def of(self, gradients: StepGradients, rate: float) -> Iterator[Alternative]:
        updater = self._updater
        trained, state = list(updater.trained.values()), updater.optimizer.variables
        constrained = [
            (variable, variable.constraint) for variable in trained if variable.constraint
        ]
        choices = ([False, True] if each else [False] for each in (gradients.sparse, constrained))
        _, *variants = itertools.product(*choices)
        if not variants:
            return
        real_weights, real_state = self._read(trained), self._read(state)
        for dense, unconstrained in variants:
            _assign_all(state, self._states.get((dense, unconstrained), real_state))
            for variable, constraint in constrained:
                variable.constraint = None if unconstrained else constraint
            updater.take_rate(tf.constant(rate, tf.float64))
            given = updater.listed(StepGradients(gradients.dense) if dense else gradients)
            self._strategy.run(updater.apply, (given,))
            self._states[dense, unconstrained] = self._read(state)
            results = neutral(updater.weights, self._read), neutral(updater.slots, self._read)
            for variable, constraint in constrained:
                variable.constraint = constraint
            _assign_all([*trained, *state], [*real_weights, *real_state])
            yield Alternative(dense, unconstrained, *results)


def _assign_all(variables: list[keras.Variable], values: Sequence[np.ndarray]) -> None:
    for variable, value in zip(variables, values, strict=True):
        assign(variable, value)
