"""The tiny port, with something going wrong at a chosen moment."""

import os
import signal
import time
from pathlib import Path

import torch
from faithful import tiny

from twinrun.shared.distributed.rank import RankInfo


def _at_step(step, act, rank="1"):
    model, calls = tiny(), []

    def count(module, inputs, outputs):
        calls.extend([None] * torch.is_grad_enabled())
        own = str(RankInfo.from_environment().rank)
        return act(outputs) if len(calls) == step and own == rank else None

    model.register_forward_hook(count)
    return model


def raises():
    return _at_step(7, lambda _: 1 / 0)


def is_killed():
    return _at_step(7, lambda _: os.kill(os.getpid(), signal.SIGKILL))


def runs_out_of_memory():
    return _at_step(7, lambda _: torch.empty(2**50))


def hangs():
    return _at_step(7, lambda _: time.sleep(600))


def turns_nan():
    return _at_step(7, lambda outputs: outputs * torch.nan)


def turns_nan_alone():
    return _at_step(17, lambda outputs: outputs * torch.nan, rank="0")


def always_raises():
    (model := tiny()).register_forward_pre_hook(
        lambda *_: (torch.is_grad_enabled() and 1 / 0) or None
    )
    return model


def is_killed_once(marker):
    def once(_):
        if not Path(marker).exists():
            Path(marker).touch()
            os.kill(os.getpid(), signal.SIGKILL)

    return _at_step(7, once)


def evaluates_slowly():
    """Each batch is quick enough, but the other worker waits for longer than the timeout."""

    def dawdle(module, inputs):
        time.sleep(5 * (len(inputs[0]) == 100))

    (model := tiny()).register_forward_pre_hook(dawdle)
    return model


def is_preempted_after_its_last_step():
    model, steps = tiny(), []

    def signal_the_command(module, inputs):
        steps.extend([None] * torch.is_grad_enabled())
        if steps and not torch.is_grad_enabled():
            os.kill(os.getppid(), signal.SIGTERM)

    model.register_forward_pre_hook(signal_the_command)
    return model


def counts_its_steps():
    def count(module, inputs):
        module.steps += torch.is_grad_enabled()

    (model := tiny()).register_buffer("steps", torch.zeros(()))
    model.register_forward_pre_hook(count)
    return model


def fed_from_the_device():
    """On the CPU, by the code that feeds a GPU."""
    from twinrun.shared.train.replica import ReplicaSpec

    ReplicaSpec.data_on_device = True
    return tiny()


def has_a_late_chief():
    """The other parameter-server workers take every step before the chief asks for one."""
    from twinrun.shared.train.asynchronous import Chief

    prepare = Chief._prepare

    def late(self):
        prepare(self)
        take = self._servers.ticket

        def ticket():
            while not self._servers.tally("left"):
                time.sleep(0.01)
            return take()

        self._servers.ticket = ticket

    Chief._prepare = late
    return tiny()
