"""Runs a job's processes on one host. The command calls it directly, or through a channel, so
every argument and answer is plain JSON."""

import atexit
import os
import shutil
import signal
import socket
import sys
import time
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import psutil

from runners.launch import gpus, requirements
from runners.launch.host_info import HostInfo, local_host_info
from runners.launch.processes import Process, child, how_it_ended, scratch_folder
from twinrun.shared.config.keys import build
from twinrun.shared.config.schema import Framework, uses_horovod
from twinrun.shared.data.dataset import Dataset
from twinrun.shared.data.prepare import prepare
from twinrun.shared.distributed import watchdog
from twinrun.shared.distributed.job import Job, Outcome
from twinrun.shared.distributed.rank import RankInfo

_NOTE_STATUS = (
    'into="$1"; shift; "$@"; status=$?; echo $status > "$into$HOROVOD_RANK"; exit $status'
)
_OF_LAUNCHERS = ("OMPI_", "PMIX_", "PMI_", "TWINRUN_RANK", "TWINRUN_SIZE", "HOROVOD_RANK")
_LOG_TAIL_BYTES = 2**20


class Agent:
    def __init__(self) -> None:
        self._for_good, self._for_job = ExitStack(), ExitStack()
        self._own_folder: Path | None = None
        self._data: Path | None = None
        self._ranks: list[int] = []
        self._processes: dict[int | None, Process] = {}
        """By rank; horovodrun's has none."""
        self._stopped_since: dict[int, float] = {}
        self._gpu_samples: list[gpus.Gpu] = []
        self._sampled_at = 0.0
        self.job: Job | None = None

    def info(self) -> HostInfo:
        return local_host_info()

    def vet(self, settings: dict[str, Any], frameworks: list[Framework]) -> dict[str, Any]:
        """Gets the data ready. Gives what must be the same on every host."""
        config = build(settings)
        found: dict[str, Any] = requirements.fingerprint(config, frameworks)
        self._data = prepare(config.data, torch_python=requirements.interpreter(config, "torch"))
        return found | {"the data's hash": Dataset.open(self._data).sha256}

    def reserve(self, address: str) -> int:
        """A port that stays free for this job: bound here, and open to one that reuses it."""
        holder = self._for_job.enter_context(socket.socket())
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind((address, 0))
        return int(holder.getsockname()[1])

    def start(self, fields: dict[str, Any], ranks: list[int], away: bool) -> None:
        """An agent that is `away` does not see the command's files."""
        job = self._accept(fields, ranks, away)
        variables = {k: v for k, v in os.environ.items() if not k.startswith(_OF_LAUNCHERS)}
        python = requirements.interpreter(job.config, job.config.framework)
        # -P keeps the user's folder, which may have a `shared` of its own, off the import path.
        worker = [python, "-P", "-m", "runners.worker", str(job.scratch)]
        size = len(job.places)
        if len(ranks) == size and uses_horovod(job.config.framework, size):
            layout = ["-np", str(size), "-H", f"localhost:{size}", "--network-interface", "lo"]
            launcher = [python, "-P", "-m", "runners.launch.horovodrun", "--gloo", *layout]
            noting = ["/bin/sh", "-c", _NOTE_STATUS, "sh", str(job.marker("status", ""))]
            self._spawn(None, [*launcher, *noting, *worker], variables)
        else:
            for rank in ranks:
                self._spawn(rank, worker, variables | RankInfo(rank, size).as_environment())

    def work_here(self, fields: dict[str, Any], ranks: list[int], away: bool) -> None:
        """Horovod can share the MPI that this process has started, but a child cannot."""
        from runners.worker import work

        job = self._accept(fields, ranks, away)
        outcome = work(job.scratch, RankInfo(ranks[0], len(job.places), "openmpi"))
        job.marker("pid", ranks[0]).unlink()
        if outcome.error and outcome.error != "StoppedError":
            # The others may wait in an allreduce for ever. Our exit makes mpirun end them.
            if ranks[0] == 0:
                atexit.register(os._exit, outcome.status)  # Before Horovod's own, which would wait.
                outcome.raise_error()
            time.sleep(3)
            print(f"error: {outcome.value}", file=sys.stderr, flush=True)
            os._exit(outcome.status)

    def poll(self) -> dict[str, Any]:
        assert self.job
        job, now = self.job, time.time()
        statuses = {rank: self._status(rank) for rank in self._ranks}
        outcomes = {outcome.rank: outcome for outcome in Outcome.all_in(job.scratch)}
        for rank in (rank for rank in self._ranks if rank not in outcomes):
            if fate := self._fate(rank, statuses[rank], now):
                frozen = statuses[rank] is None
                outcomes[rank] = Outcome.loss(rank, f"{job.who(rank)}, {fate}", frozen=frozen)
        if job.on_gpu and now > self._sampled_at + 1:
            self._sampled_at, own = now, {u for r in self._ranks for u in job.place(r).gpus}
            if all(job.marker("training", rank).exists() for rank in self._ranks[:1]):
                self._gpu_samples += [gpu for gpu in gpus.visible() if gpu["uuid"] in own]
        return {
            "now": now,
            "outcomes": [vars(outcome) for outcome in outcomes.values()],
            "training": [rank for rank in self._ranks if job.marker("training", rank).exists()],
        }

    def ask_to_stop(self) -> None:
        for rank in self._ranks:
            with suppress(psutil.NoSuchProcess):
                if self.job and self.job.marker("training", rank).exists():
                    self._process(rank).terminate()

    def stop(self) -> dict[str, Any]:
        """Ends what is left of the job. Gives the GPUs' samples, and logs the command lacks."""
        job, logs = self.job, {}
        for rank in self._ranks:
            if job and self._status(rank) is not None:  # Its number may go to another process.
                job.marker("pid", rank).unlink(missing_ok=True)
        self._for_job.close()
        for log in (self._own_folder / "logs").glob("*") if job and self._own_folder else ():
            logs[log.name] = log.read_bytes()[-_LOG_TAIL_BYTES:].decode(errors="replace")
            log.unlink()
        self.job, self._ranks, self._processes = None, [], {}
        return {"logs": logs, "gpu_samples": self._gpu_samples if job else []}

    def close(self) -> None:
        self.stop()
        self._for_good.close()

    def _accept(self, fields: dict[str, Any], ranks: list[int], away: bool) -> Job:
        scratch = self._for_job.enter_context(scratch_folder())
        job = replace(Job.from_json(fields), scratch=scratch)
        if away:
            own = self._own_folder or self._for_good.enter_context(scratch_folder())
            self._own_folder = own
            if job.task == "record":
                shutil.rmtree(own / "reference", ignore_errors=True)
            job = replace(
                job, folder=own, reference=own / "reference", data=job.data and self._data
            )
        job.save()
        self.job, self._ranks, self._sampled_at = job, ranks, 0.0
        self._stopped_since, self._gpu_samples = {}, []
        return job

    def _spawn(self, rank: int | None, command: list[str], variables: dict[str, str]) -> None:
        assert self.job
        log = self.job.log(rank or 0)
        log = log.with_name("horovodrun.log") if rank is None else log
        process = self._for_job.enter_context(child(command, variables, log))
        marker = self.job.marker("pid", "launcher" if rank is None else rank)
        marker.write_text(str(process.pid))
        self._for_job.callback(marker.unlink, missing_ok=True)
        self._processes[rank] = process

    def _process(self, rank: int) -> psutil.Process:
        assert self.job
        try:
            return psutil.Process(int(self.job.marker("pid", rank).read_text()))
        except (FileNotFoundError, ValueError):
            raise psutil.NoSuchProcess(0) from None

    def _status(self, rank: int) -> int | None:
        """The exit status of a rank that has ended."""
        assert self.job
        with suppress(FileNotFoundError, ValueError):
            return int(self.job.marker("status", rank).read_text())
        process = self._processes.get(rank) or self._processes.get(None)
        return process.poll() if process else None

    def _fate(self, rank: int, status: int | None, now: float) -> str | None:
        """Of a worker that has left no outcome and never will."""
        assert self.job
        log, timeout = self.job.log(rank), self.job.config.layout.timeout_seconds
        if status is None:
            with suppress(psutil.NoSuchProcess):
                if self._process(rank).status() != psutil.STATUS_STOPPED:
                    self._stopped_since.pop(rank, None)
                elif now > self._stopped_since.setdefault(rank, now) + timeout:
                    return f"has been frozen (SIGSTOP) for {timeout:g} s (layout.timeout_seconds)."
            return None
        if not log.exists():
            return f"never started. The logs are in {log.parent}"
        if status == 1 and watchdog.MARK.encode() in log.read_bytes()[-_LOG_TAIL_BYTES:]:
            return (
                f"made no progress for {timeout:g} s (layout.timeout_seconds), by itself or "
                f"waiting for another. Its stacks are in logs/{log.name}."
            )
        return f"{how_it_ended(status)}. Its log is logs/{log.name}."


def stop_on_signal(agent: Agent) -> None:
    """For an agent whose command runs elsewhere: a launcher may signal any of its ranks."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: agent.ask_to_stop())
