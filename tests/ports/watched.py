"""Keras models that let a test see what the other side of a check does meanwhile."""

import time

import originals

from twinrun.shared.parity.tracing import stream


def _after_the_first_step(act):
    save = stream.TraceStream.save_step

    def saved(self, step, probes):
        save(self, step, probes)
        if step.number == 1:
            act(self._path("start").parent)

    stream.TraceStream.save_step = saved
    return originals.tiny()


def waits_for_the_candidate():
    def wait(folder):
        while not list(folder.glob("candidate/1-weights*")):
            time.sleep(0.05)
        time.sleep(1)  # For the progress line to show it.

    return _after_the_first_step(wait)


def never_ends():
    return _after_the_first_step(lambda _: time.sleep(3600))


def raises():
    return _after_the_first_step(lambda _: 1 / 0)
