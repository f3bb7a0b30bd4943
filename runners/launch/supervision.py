"""Polls running jobs' agents until they end, and forwards stop signals to their workers."""

import signal
import time
from collections.abc import Callable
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
_CHECK_POLL_SECONDS = 0.04
"""A user waits for a check, and its steps are not timed."""
_GRACE_SECONDS = 1.0
"""How long to keep polling after a failure, in case its cause is yet to be reported."""


class RunningJob:
    """A job that has been started, and what its agents have reported of it."""

    def __init__(self, job: Job, agents: RanksByAgent) -> None:
        self.job = job
        self.stage = "starting"
        self.reply: object = None
        """The lowest rank's, once the job has ended."""
        self.lost: list[str] = []
        """The error of each asynchronous worker that it went on without."""
        self._agents = agents
        self._ranks = sorted(chain(*agents.values()))
        self._workers = [rank for rank in self._ranks if rank < job.config.layout.workers]
        self._outcomes: dict[int, Outcome] = {}
        self._training: set[int] = set()
        self._stop_requested = False
        self._deadline: float | None = None

    def has_ended(self, signalled: bool) -> bool:
        """Polls the agents. After a failure, raises the error that caused the others."""
        self._poll()
        started = self._training.issuperset(self._workers)
        if signalled and not self._stop_requested:
            if not (started and self._workers):
                raise KeyboardInterrupt
            for agent in (agent for agent in self._agents if not agent.broken):
                agent.call(Agent.request_stop, timeout=self.job.config.layout.timeout_seconds)
            self._stop_requested = True
        asynchronous = is_asynchronous(self.job.config.framework)
        in_order = sorted(self._outcomes.values(), key=Outcome.causal_order)
        failures = {each.rank: each.failure for each in in_order if each.failure}
        expendable = self._workers[1:] if asynchronous and started else []
        fatal = [failure for rank, failure in failures.items() if rank not in expendable]
        ended = self._outcomes.keys() >= set(self._ranks[:1] if asynchronous else self._ranks)
        if fatal:
            self._deadline = self._deadline or time.monotonic() + _GRACE_SECONDS
            if ended or time.monotonic() > self._deadline:
                # After any other error than this, the command might start its next job.
                raise StoppedError(fatal[0].message) if signalled else fatal[0].error()
        elif ended:
            self.reply = self._outcomes[self._ranks[0]].reply
            self.lost = [each.message for each in failures.values()]
            self.stage = "done"
        return ended and not fatal

    def _poll(self) -> None:
        """Keeps each rank's first outcome, timed by this host's clock."""
        config = self.job.config
        for agent, ranks in self._agents.items():
            try:
                result = agent.call(Agent.poll, timeout=config.layout.timeout_seconds)
            except WorkerLostError as error:
                message = f"{error} It runs rank {', '.join(map(str, ranks))}."
                if not is_asynchronous(config.framework):
                    raise WorkerLostError(message) from None
                outcomes = [Outcome.lost(rank, message) for rank in ranks]
            else:
                self._training.update(result.training)
                self.stage = result.stage or self.stage
                skew = time.time() - result.agent_time
                outcomes = [replace(o, ended_at=o.ended_at + skew) for o in result.outcomes]
            for outcome in outcomes:
                self._outcomes.setdefault(outcome.rank, outcome)


def supervise(
    jobs: list[RunningJob], signals: list[int], on_end: Callable[[RunningJob], None]
) -> None:
    """Returns when all have ended, and raises when one fails. Appends stop signals to `signals`."""

    def on_signal(number: int, _: object) -> None:
        if signal.SIGINT in signals:  # Only a user asks twice; launchers repeat their SIGTERM.
            raise KeyboardInterrupt
        signals.append(number)

    running = list(jobs)
    timed = any(each.job.task in ("train", "time") for each in jobs)
    with handle_stop_signals(on_signal):
        while True:
            for ended in [each for each in running if each.has_ended(bool(signals))]:
                running.remove(ended)
                on_end(ended)
            if not running:
                return
            time.sleep(_POLL_SECONDS if timed else _CHECK_POLL_SECONDS)
