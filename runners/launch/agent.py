"""The agent: starts and monitors the workers of one host, as torchrun's agent does."""

import atexit
import os
import shutil
import socket
import sys
import time
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from pathlib import Path

import psutil

from runners.launch import allocator, requirements
from runners.launch.host_info import Gpu, HostInfo, local_host_info, visible_gpus
from twinrun.shared.config.schema import Config, Framework, uses_horovod
from twinrun.shared.data.dataset import Dataset
from twinrun.shared.data.loaded.running import already_loaded
from twinrun.shared.data.made_up import Signature, prepare_made_up
from twinrun.shared.data.prepare import prepare
from twinrun.shared.distributed import watchdog
from twinrun.shared.distributed.job import Job, Outcome
from twinrun.shared.distributed.rank import RankInfo
from twinrun.shared.errors import StoppedError
from twinrun.shared.processes import Process, child_process, describe_exit, scratch_folder

_SAVE_STATUS = 'to="$1"; shift; "$@"; status=$?; echo $status > "$to$HOROVOD_RANK"; exit $status'
_LAUNCHER_VARIABLES = ("OMPI_", "PMIX_", "PMI_", "TWINRUN_RANK", "TWINRUN_SIZE", "HOROVOD_RANK")
_LOG_TAIL_BYTES = 2**20


@dataclass(frozen=True)
class PollResult:
    """Which of an agent's ranks have ended, and which have reached their training loop."""

    outcomes: list[Outcome]
    training: list[int]
    agent_time: float
    stage: str = ""
    """What rank 0 is doing, if it runs here and has said."""


@dataclass(frozen=True)
class StopResult:
    """A job's GPU samples, and by file name the logs that the launcher cannot read itself."""

    gpu_samples: list[Gpu]
    logs: dict[str, str]


class Agent:
    """Runs one job at a time. Remote calls are validated against these methods' annotations."""

    def __init__(self) -> None:
        self._resources = ExitStack()
        self._job_resources = ExitStack()
        self._local_folder: Path | None = None
        """Stands in for the run folder on a host that cannot see it."""
        self._local_data: Path | None = None
        self._clear_job()

    def _clear_job(self) -> None:
        self.job: Job | None = None
        self._ranks: list[int] = []
        self._processes: dict[int, Process] = {}
        """By rank. The ranks that horovodrun started all map to its process."""
        self._frozen_since: dict[int, float] = {}
        self._gpu_samples: list[Gpu] = []
        self._sampled_at = 0.0

    def host_info(self) -> HostInfo:
        return local_host_info()

    def fingerprint(
        self,
        config: Config,
        frameworks: list[Framework],
        data_hash: str | None = None,
        working_folder: Path | None = None,
        signature: Signature | None = None,
    ) -> dict[str, str]:
        """Prepares the data here. Returns the versions and hashes that all hosts must share.

        A `data.load` function runs in the launcher's `working_folder`, if this host has it. It does
        not run if the cache has the launcher's `data_hash`, so a host's agents run it only once.
        With a `signature`, the data is made up from that.
        """
        found = requirements.fingerprint(config, frameworks)
        cached = already_loaded(config.data, data_hash) if data_hash else None
        if signature:
            cached = prepare_made_up(signature)
        self._local_data = cached or prepare(
            config.data,
            torch_python=requirements.interpreter(config, "torch"),
            tf_python=config.python.tf,
            working_folder=working_folder if working_folder and working_folder.is_dir() else None,
        )
        return found | {"the data's hash": Dataset.open(self._local_data).sha256}

    def reserve_port(self, address: str) -> int:
        """Binds a free port until the job ends. A worker can bind it too, with SO_REUSEADDR."""
        holder = self._job_resources.enter_context(socket.socket())
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind((address, 0))
        return int(holder.getsockname()[1])

    def start(self, job: Job, ranks: list[int], shares_files: bool) -> None:
        """Starts `ranks`. `shares_files` says whether this host sees the launcher's files."""
        job = self._prepare(job, ranks, shares_files)
        env = {k: v for k, v in os.environ.items() if not k.startswith(_LAUNCHER_VARIABLES)}
        if job.checks:
            env = allocator.with_huge_pages(env)
        # -P keeps the user's folder, which may have a `runners` of its own, off the import path.
        python = [requirements.interpreter(job.config, job.config.framework), "-P", "-m"]
        worker = [*python, "runners.worker", str(job.scratch)]
        size = len(job.places)
        if len(ranks) == size and uses_horovod(job.config.framework, size) and job.task != "script":
            layout = ["-np", str(size), "-H", f"localhost:{size}", "--network-interface", "lo"]
            wrapper = ["/bin/sh", "-c", _SAVE_STATUS, "sh", str(job.marker("status", ""))]
            command = [*python, "runners.launch.horovodrun", "--gloo", *layout, *wrapper, *worker]
            log = job.log(0).with_name("horovodrun.log")
            child = child_process(command, env, log, job.marker("pid", "launcher"))
            self._processes = dict.fromkeys(ranks, self._job_resources.enter_context(child))
            return
        for rank in ranks:
            env |= {"TWINRUN_RANK": str(rank), "TWINRUN_SIZE": str(size)}
            child = child_process(worker, env, job.log(rank), job.marker("pid", rank))
            self._processes[rank] = self._job_resources.enter_context(child)

    def run_in_process(self, job: Job, ranks: list[int], shares_files: bool) -> None:
        """Runs one rank here: Horovod can use this process's MPI session, but not from a child."""
        from runners.worker import work

        job = self._prepare(job, ranks, shares_files)
        failure = work(job.scratch, RankInfo(ranks[0], len(job.places), "openmpi")).failure
        job.marker("pid", ranks[0]).unlink()
        if failure and not isinstance(error := failure.error(), StoppedError):
            # The other ranks may wait in an allreduce for ever. Exiting makes mpirun end them.
            if ranks[0] == 0:
                atexit.register(os._exit, error.status)  # Before Horovod's hook, which blocks.
                raise error
            time.sleep(3)
            print(f"error: {error}", file=sys.stderr, flush=True)
            os._exit(error.status)

    def poll(self) -> PollResult:
        job = self.job
        assert job
        now = time.time()
        # Statuses first: a worker saves its outcome and then exits.
        statuses = {rank: self._exit_status(job, rank) for rank in self._ranks}
        outcomes = {outcome.rank: outcome for outcome in Outcome.all_in(job.scratch)}
        for rank, status in statuses.items():
            if rank not in outcomes and (reason := self._why_lost(job, rank, status, now)):
                message = f"{job.who(rank)}, {reason}"
                outcomes[rank] = Outcome.lost(rank, message, frozen=status is None)
        training = [rank for rank in self._ranks if job.marker("training", rank).exists()]
        if job.on_gpu and self._ranks[0] in training and now > self._sampled_at + 1:
            self._sampled_at = now
            used = {uuid for rank in self._ranks for uuid in job.place(rank).gpus}
            self._gpu_samples += [gpu for gpu in visible_gpus() if gpu.uuid in used]
        marker = job.marker("stage", 0)
        stage = marker.read_text() if marker.exists() else ""
        return PollResult(list(outcomes.values()), training, now, stage)

    def request_stop(self) -> None:
        """Sends SIGTERM to the ranks that are training, which then checkpoint and exit."""
        for rank in self._ranks:
            with suppress(psutil.NoSuchProcess):
                if self.job and self.job.marker("training", rank).exists():
                    _worker_process(self.job, rank).terminate()

    def stop(self) -> StopResult:
        """Kills what is left of the job, and readies the agent for the next."""
        for rank in self._ranks:
            if self.job and self._exit_status(self.job, rank) is not None:
                self.job.marker("pid", rank).unlink(missing_ok=True)  # The pid may be reused.
        self._job_resources.close()
        result = StopResult(self._gpu_samples, {})
        for log in self._local_folder.glob("logs/*") if self._local_folder else ():
            result.logs[log.name] = log.read_bytes()[-_LOG_TAIL_BYTES:].decode(errors="replace")
            log.unlink()
        self._clear_job()
        return result

    def close(self) -> None:
        self.stop()
        self._resources.close()

    def _prepare(self, job: Job, ranks: list[int], shares_files: bool) -> Job:
        """Points the job at this host's folders, and saves it for the workers to read."""
        job = replace(job, scratch=self._job_resources.enter_context(scratch_folder()))
        if not shares_files:
            folder = self._local_folder or self._resources.enter_context(scratch_folder())
            self._local_folder = folder
            reference = folder / "reference"
            if job.task == "record":
                shutil.rmtree(reference, ignore_errors=True)
            data = job.data and self._local_data
            job = replace(job, folder=folder, reference=reference, data=data)
        job.save()
        self.job = job
        self._ranks = ranks
        return job

    def _exit_status(self, job: Job, rank: int) -> int | None:
        with suppress(FileNotFoundError, ValueError):
            return int(job.marker("status", rank).read_text())
        return self._processes[rank].poll() if rank in self._processes else None

    def _why_lost(self, job: Job, rank: int, status: int | None, now: float) -> str | None:
        """Why a worker will never save an outcome, or None if it still may."""
        timeout = job.config.layout.timeout_seconds
        if status is None:
            with suppress(psutil.NoSuchProcess):
                if _worker_process(job, rank).status() != psutil.STATUS_STOPPED:
                    self._frozen_since.pop(rank, None)
                elif now > self._frozen_since.setdefault(rank, now) + timeout:
                    return f"has been frozen (SIGSTOP) for {timeout:g} s (layout.timeout_seconds)."
            return None
        log = job.log(rank)
        if not log.exists():
            return f"never started. The logs are in {log.parent}"
        if status == 1 and watchdog.LOG_PREFIX in log.read_bytes()[-_LOG_TAIL_BYTES:]:
            return (
                f"made no progress for {timeout:g} s (layout.timeout_seconds), by itself or "
                f"waiting for another. Its stacks are in logs/{log.name}."
            )
        return f"{describe_exit(status)}. Its log is logs/{log.name}."


def _worker_process(job: Job, rank: int) -> psutil.Process:
    try:
        return psutil.Process(int(job.marker("pid", rank).read_text()))
    except (FileNotFoundError, ValueError):
        raise psutil.NoSuchProcess(0) from None
