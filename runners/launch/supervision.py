"""Polls a running job's agents until it ends, and forwards stop signals to its workers."""

import signal
import time
from dataclasses import replace
from itertools import chain

from runners.launch.agent import Agent
from runners.launch.rpc import AgentClient
from twinrun.shared.config.schema import is_asynchronous
from twinrun.shared.distributed.job import Job, Outcome
from twinrun.shared.distributed.signals import handle_stop_signals
from twinrun.shared.errors import StoppedError, WorkerLostError

RanksByAgent = dict[AgentClient, list[int]]
_POLL_SECONDS = 0.1
_GRACE_SECONDS = 1.0
"""How long to keep polling after a failure, in case its cause is yet to be reported."""


def supervise(job: Job, agents: RanksByAgent, signals: list[int]) -> tuple[object, list[str]]:
    """Returns the lowest rank's reply, and the error of each asynchronous worker that was lost.

    Raises the error that caused the others. Appends each stop signal received to `signals`.
    """

    def on_signal(number: int, _: object) -> None:
        if signal.SIGINT in signals:  # Only a user asks twice; launchers repeat their SIGTERM.
            raise KeyboardInterrupt
        signals.append(number)

    ranks = sorted(chain(*agents.values()))
    workers = [rank for rank in ranks if rank < job.config.layout.workers]
    asynchronous = is_asynchronous(job.config.framework)
    started = stop_requested = False
    deadline = None
    outcomes: dict[int, Outcome] = {}
    with handle_stop_signals(on_signal):
        while True:
            polled, training = _poll(job, agents)
            outcomes = polled | outcomes
            started = started or training.issuperset(workers)
            if signals and not stop_requested:
                if not (started and workers):
                    raise KeyboardInterrupt
                for agent in (agent for agent in agents if not agent.broken):
                    agent.call(Agent.request_stop, timeout=job.config.layout.timeout_seconds)
                stop_requested = True
            in_order = sorted(outcomes.values(), key=Outcome.causal_order)
            failures = {each.rank: each.failure for each in in_order if each.failure}
            expendable = workers[1:] if asynchronous and started else []
            fatal = [failure for rank, failure in failures.items() if rank not in expendable]
            ended = outcomes.keys() >= set(ranks[:1] if asynchronous else ranks)
            if fatal:
                deadline = deadline or time.monotonic() + _GRACE_SECONDS
                if ended or time.monotonic() > deadline:
                    # After any other error than this, the command might start its next job.
                    raise StoppedError(fatal[0].message) if signals else fatal[0].error()
            elif ended:
                return outcomes[ranks[0]].reply, [each.message for each in failures.values()]
            time.sleep(_POLL_SECONDS)


def _poll(job: Job, agents: RanksByAgent) -> tuple[dict[int, Outcome], set[int]]:
    """The outcomes so far, timed by this host's clock, and the ranks that are training."""
    outcomes: dict[int, Outcome] = {}
    training: set[int] = set()
    for agent, ranks in agents.items():
        try:
            result = agent.call(Agent.poll, timeout=job.config.layout.timeout_seconds)
        except WorkerLostError as error:
            message = f"{error} It runs rank {', '.join(map(str, ranks))}."
            if not is_asynchronous(job.config.framework):
                raise WorkerLostError(message) from None
            outcomes |= {rank: Outcome.lost(rank, message) for rank in ranks}
            continue
        training.update(result.training)
        skew = time.time() - result.agent_time
        outcomes |= {o.rank: replace(o, ended_at=o.ended_at + skew) for o in result.outcomes}
    return outcomes, training
