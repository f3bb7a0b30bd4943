"""Runs a script as `__main__` in this worker, in a time limit and without changing its files."""

import os
import random
import re
import runpy
import signal
import sys
import tempfile
import time
import traceback
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from typing import Any, Protocol
from unittest.mock import patch

import numpy as np

from twinrun.shared.config.schema import side_of
from twinrun.shared.config.script import Script
from twinrun.shared.distributed.job import Job, Outcome
from twinrun.shared.distributed.watchdog import Watchdog
from twinrun.shared.errors import Float64UnavailableError, InputError
from twinrun.shared.files import cache_folder, tail_of
from twinrun.shared.model.advice import advice_for_script
from twinrun.shared.model.factories import Factories, users_line, users_traceback
from twinrun.shared.records import save_record
from twinrun.shared.script import children
from twinrun.shared.script.log import WRITTEN, ScriptLog, load_logs, log_path
from twinrun.shared.script.monitor import PHASE_SECONDS, Monitor, Stop
from twinrun.shared.script.overlay.redirection import Overlay
from twinrun.shared.script.source import may_set_rate_by_hand, may_stop_by_hand

_WATCHDOG_MARGIN = 10
_POLL_SECONDS = 0.05
_CACHES = (".cache", ".keras", ".triton")
_LONG_DRY_RUN_SECONDS = 30


def cache_folders() -> list[Path]:
    """Where a script may write for good, so that what it downloads is kept."""
    return [cache_folder(), *(Path.home() / name for name in _CACHES)]


class Watcher(Protocol):
    """A side's hooks on its framework."""

    def active(self, overlay: Overlay) -> AbstractContextManager[None]: ...

    def finish(self) -> np.ndarray:
        """Completes the log. Returns each group's rate at each update."""


class _TimeoutError(BaseException):
    """Raised where the script is when it has made no progress for too long."""


class ScriptRun:
    """One worker's run of a script. Only rank 0 goes on after it."""

    def __init__(self, job: Job, rank: int) -> None:
        assert job.reference
        self._job = job
        self._rank = rank
        self._side = side = side_of(job.config.framework)
        self._key = f"script.{side}"
        self.script = Script.of(job.config, side)
        self.factories = Factories()
        ranks = range(job.config.layout.workers)
        self._logs = [log_path(job.reference, side, each) for each in ranks]
        job.reference.mkdir(parents=True, exist_ok=True)
        self._stopped = job.reference / f"{side}-stopped"
        self._timeout = job.config.layout.timeout_seconds
        self._watchdog = Watchdog(self._timeout + _WATCHDOG_MARGIN)
        self._until_exit = ExitStack()
        self._is_saved = False
        self._is_running = False
        source = self.script.source()
        log = ScriptLog(side=side, may_stop_by_hand=may_stop_by_hand(source))
        self.monitor = Monitor(log, self._on_progress)
        if may_set_rate_by_hand(source):  # Only running the loop shows its later rates.
            self.monitor.dry_run_seconds = _LONG_DRY_RUN_SECONDS

    def follow(self, watcher: Watcher) -> list[ScriptLog]:
        """Returns every worker's log."""
        self._watcher = watcher
        job = self._job
        passed = [job.folder, self._logs[0].parent, Path(tempfile.gettempdir()), *cache_folders()]
        overlay = Overlay(job.folder / WRITTEN, passed)
        self._until_exit.enter_context(overlay.active())  # The script's threads outlive it.
        for seed in (random.seed, np.random.seed):  # By rank, as unseeded workers would differ.
            seed(job.config.seed + self._rank)
        sys.addaudithook(self._audit)
        try:
            with self._environment(), watcher.active(overlay):
                self._run()
        finally:
            children.kill_children()
        self._save()
        if self._rank:
            self._watchdog.rest()
            while True:  # Leaving would break the others' collectives. The agent ends it.
                time.sleep(self._timeout)
        self._wait_for_the_others()
        self._stopped.touch()
        self._watchdog.allow_set_up()
        return load_logs(self._logs[0].parent, self._side, len(self._logs))

    def _run(self) -> None:
        script = self.script
        log = self.monitor.log
        try:
            try:
                self._is_running = True
                self._restart_timer()
                if script.is_module:
                    runpy.run_module(script.target, run_name="__main__", alter_sys=True)
                else:
                    self.factories.remember(Path(script.target))
                    runpy.run_path(script.target, run_name="__main__")
            except SystemExit as error:
                if error.code:
                    raise
            finally:
                self._is_running = False
                signal.setitimer(signal.ITIMER_REAL, 0)
            log.ended = not self._is_saved or log.ended
        except Stop:
            pass
        except (Exception, SystemExit, _TimeoutError) as error:
            if self._is_saved or log.obstacle:
                return
            if isinstance(error, InputError) or not self.monitor.has_seen_enough:
                raise self._as_input_error(error) from error
            # The dry run's figures mean nothing, and the script may have tripped over one.
            frames = traceback.extract_tb(error.__traceback__)[::-1]
            where = users_line((frame.filename, frame.lineno) for frame in frames)
            log.not_looked_at.append(f"{script.name} after a {type(error).__name__}{where}")
            log.warnings.append(
                f"{script.name} raised in its dry run, perhaps at a figure that means nothing "
                f"there{where}: {users_traceback(error).splitlines()[-1][:200]}"
            )
            traceback.print_exc()
        if not (log.updates or log.obstacle):
            did = "takes no optimizer step" if self.monitor.batches else "trains no model"
            raise InputError(
                f"{self._key}: {script.name} ended, and {did} that twinrun could see. Give it "
                f"the arguments with which it trains, in its own process.{self._output()}"
            )

    def _as_input_error(self, error: BaseException) -> InputError:
        if isinstance(error, InputError):
            return error
        report = users_traceback(error)
        who = f"{self._key}: {self.script.name}" + f", on rank {self._rank}," * bool(self._logs[1:])
        if isinstance(error, _TimeoutError):
            stack = report.rpartition("\n")[0].partition("\n")[2]
            return InputError(
                f"{who} took no step for {self._timeout:g} s. If it needs longer, raise "
                f"layout.timeout_seconds. It was at:\n{stack}"
            )
        if isinstance(error, SystemExit):
            return InputError(f"{who} exited with {error.code!r}.{self._output()}")
        widened = self._side == "tf" and self._job.config.precision == "float64"
        if widened and (line := re.search(r"(?im)^.*(double|float64).*$", str(error))):
            return Float64UnavailableError(f"{self.script.name} failed: {line[0].strip()}")
        return InputError(f"{who} raised:\n{report}{advice_for_script(report)}")

    def _output(self) -> str:
        for stream in (sys.stdout, sys.stderr):
            stream.flush()
        tail = tail_of(self._job.log(self._rank))
        return f"\nIts output ends:\n{tail}" if tail else ""

    @contextmanager
    def _environment(self) -> Iterator[None]:
        with (
            patch.object(sys, "argv", [self.script.target, *self.script.arguments]),
            patch.dict(os.environ, MPLBACKEND="Agg", WANDB_MODE="disabled"),
            patch.multiple(sys, stdout=sys.stdout, stderr=sys.stderr),
            self.factories.importing_from(self.script.folder),
        ):
            previous = signal.signal(signal.SIGALRM, self._on_alarm)
            yield
            signal.signal(signal.SIGALRM, previous)

    def _on_progress(self) -> None:
        if not self._is_running:
            return
        if self.monitor.seconds_left == 0 or self.monitor.log.obstacle:
            self._leave()
        self._restart_timer()

    def _restart_timer(self) -> None:
        left = self.monitor.seconds_left if self.monitor.has_seen_enough else None
        signal.setitimer(signal.ITIMER_REAL, self._timeout if left is None else left + 1)
        self._watchdog.feed()

    def _on_alarm(self, *_: Any) -> None:
        if self.monitor.has_seen_enough and not self._logs[1:]:
            raise Stop
        if self.monitor.has_seen_enough:
            self._leave()
            signal.setitimer(signal.ITIMER_REAL, 1)
        else:
            raise _TimeoutError

    def _leave(self) -> None:
        """A worker that left first would keep the others waiting in a collective."""
        if self._logs[1:]:
            self._save()
        awaited = [self._stopped] if self._rank else self._logs[1:]
        if all(each.exists() for each in awaited):
            if not self._rank:
                self._stopped.touch()
            raise Stop

    def _save(self) -> None:
        if self._is_saved:
            return
        self._is_saved = True
        signal.setitimer(signal.ITIMER_REAL, 0)  # The alarm could stop the script mid-file.
        path = self._logs[self._rank]
        self.monitor.save_arrays(path, self._watcher.finish())
        save_record(path, self.monitor.log)
        if self._rank:
            Outcome(self._rank).save(self._job.scratch)

    def _wait_for_the_others(self) -> None:
        self._watchdog.allow_set_up()
        deadline = time.monotonic() + 2 * PHASE_SECONDS
        while not all(each.exists() for each in self._logs):
            if time.monotonic() > deadline:
                seen = "; ".join(self.monitor.log.not_looked_at)
                raise InputError(
                    f"{self._key}: {self.script.name} ended on rank 0, and its other workers go "
                    f"on or wait for it. Have them end together.{seen and f' Not run: {seen}.'}"
                )
            time.sleep(_POLL_SECONDS)

    def _audit(self, event: str, details: tuple[Any, ...]) -> None:
        """What another program writes cannot be redirected, and it might be an untrained model."""
        if not self._is_running or event not in children.START_EVENTS:
            return
        if children.launches(str(details[:2]), self.script.target):
            raise InputError(
                f"{self._key}: {self.script.name} starts further workers itself, which twinrun "
                "cannot observe. Set layout.workers to their number, and it starts them."
            )
        if self.monitor.is_dry and children.is_started_by_user(__file__):
            self.monitor.log.not_looked_at.append(
                f"{self.script.name} from where it starts another program{users_line()}"
            )
            raise Stop
