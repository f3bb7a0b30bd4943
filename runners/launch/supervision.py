"""Sees a started job to its end."""

import signal
import time
from dataclasses import replace
from itertools import chain

from runners.launch.links import Link
from runners.launch.processes import on_stop_signals
from twinrun.shared.config.schema import is_asynchronous
from twinrun.shared.distributed.job import Job, Outcome
from twinrun.shared.errors import StoppedError, WorkerLostError

_POLL_SECONDS = 0.1
_GRACE_SECONDS = 1.0
"""After a failure, in case its cause is yet to be reported."""


def await_outcomes(job: Job, links: dict[Link, list[int]], signals: list[int]) -> list[Outcome]:
    """Raises the first error. Gives the lowest rank's outcome, then those of workers lost.

    `links` has each agent's ranks. The signals that come are added to `signals`.
    """
    ranks, began = sorted(chain(*links.values())), False

    def note(number: int, _: object) -> None:
        if signal.SIGINT in signals:  # Only a user asks twice; launchers repeat their SIGTERM.
            raise KeyboardInterrupt
        signals.append(number)

    workers = [rank for rank in ranks if rank < job.config.layout.workers]
    asynchronous, deadline, passed_on = is_asynchronous(job.config.framework), None, False
    outcomes: dict[int, Outcome] = {}
    with on_stop_signals(note):
        while True:
            polled, training = _poll(job, links)
            outcomes = polled | outcomes
            began = began or training.issuperset(workers)
            if signals and not passed_on:
                if not (began and workers):
                    raise KeyboardInterrupt
                for link in (link for link in links if not link.broken):
                    link.call("ask_to_stop", seconds=job.config.layout.timeout_seconds)
                passed_on = True
            failures = sorted((o for o in outcomes.values() if o.error), key=Outcome.causal_order)
            lost = [
                each for each in failures if asynchronous and began and each.rank in workers[1:]
            ]
            fatal = [each for each in failures if each not in lost]
            ended = outcomes.keys() >= set(ranks[:1] if asynchronous else ranks)
            if fatal:
                deadline = deadline or time.monotonic() + _GRACE_SECONDS
                if ended or time.monotonic() > deadline:
                    _raise(fatal[0], stopping=bool(signals))
            elif ended:
                return [outcomes[ranks[0]], *lost]
            time.sleep(_POLL_SECONDS)


def _poll(job: Job, links: dict[Link, list[int]]) -> tuple[dict[int, Outcome], set[int]]:
    outcomes, training = dict[int, Outcome](), set[int]()
    for link, ranks in links.items():
        try:
            report = link.call("poll", seconds=job.config.layout.timeout_seconds)
        except WorkerLostError as error:
            message = f"{error} It runs rank {', '.join(map(str, ranks))}."
            if not is_asynchronous(job.config.framework):
                raise WorkerLostError(message) from None
            outcomes |= {rank: Outcome.loss(rank, message) for rank in ranks}
            continue
        training.update(report["training"])
        for outcome in (Outcome(**fields) for fields in report["outcomes"]):
            by_our_clock = outcome.ended_at + time.time() - report["now"]
            outcomes[outcome.rank] = replace(outcome, ended_at=by_our_clock)
    return outcomes, training


def _raise(failure: Outcome, stopping: bool) -> None:
    if stopping:  # Then it is no failure of this one job, after which the command might go on.
        raise StoppedError(failure.value)
    failure.raise_error()
