"""The launcher: runs a command's jobs through one agent on each host.

Under an external launcher (horovodrun, mpirun, srun, torchrun), only rank 0 runs the command.
Every other rank serves it as an agent.
"""

import copy
import sys
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import Generic, TypeVar

from runners.launch import rendezvous, requirements, ssh
from runners.launch.agent import Agent
from runners.launch.host_info import LOOPBACK, Gpu, HostInfo, is_this_host
from runners.launch.placement import busy_gpu_warnings, place, place_manual_task
from runners.launch.rpc import AgentClient
from runners.launch.supervision import RanksByAgent, RunningJob, supervise
from twinrun.shared.config.hosts import slots_by_host
from twinrun.shared.config.schema import Config, Framework, uses_horovod
from twinrun.shared.data.made_up import Signature
from twinrun.shared.distributed.job import Job
from twinrun.shared.distributed.rank import RankInfo
from twinrun.shared.errors import InputError, TwinrunError, WorkerLostError
from twinrun.shared.records import from_json
from twinrun.shared.train.results import GpuUsage, Layout

Reply = TypeVar("Reply")


@dataclass(frozen=True)
class JobResult(Generic[Reply]):
    """What a finished job returns to the command."""

    reply: Reply
    """From the lowest rank."""
    layout: Layout
    lost: list[str]
    """The error of each asynchronous worker that the job went on without."""


class Launcher:
    """Places each job's ranks on the hosts, starts them and waits for them."""

    def __init__(self, rank_info: RankInfo) -> None:
        self.rank_info = rank_info
        self.external_size = rank_info.size if rank_info.launcher else None
        """The world size, if an external launcher started this command."""
        other_ranks = rendezvous.accept_ranks(rank_info) if rank_info.size > 1 else []
        self._agents = [AgentClient(), *other_ranks]
        self._hosts: list[HostInfo] = []
        """One for each agent, in the same order."""
        self.running: list[RunningJob] = []
        """The jobs that run now, or that ran last."""
        self._signals: list[int] = []
        self._verified: tuple[Config, list[Framework], dict[str, str]] | None = None
        self._signature: Signature | None = None

    def connect(self, config: Config) -> None:
        """Starts an agent on each of `layout.hosts`, and asks every agent about its host."""
        if config.layout.hosts:
            slots = slots_by_host(config.layout.hosts)
            local_names = list(filter(is_this_host, slots))
            if not local_names:
                raise InputError(
                    f"layout.hosts names {', '.join(slots)}, and this host is not among them. "
                    "Run the command on one of those: it keeps the run folder."
                )
            self.shutdown()
            self._agents = [AgentClient(local_names[0], sum(map(slots.pop, local_names)))]
            for name, count in slots.items():
                self._agents.append(ssh.start_agent(name, count, config.layout))
        local_ends = (agent.addresses[0] for agent in self._agents if agent.addresses)
        local_address = next((end for end in local_ends if end != LOOPBACK), LOOPBACK)
        self._hosts = []
        for agent in self._agents:
            info = agent.call(Agent.host_info)
            agent.name = agent.name or info.name
            is_remote = agent.addresses and info.network_id != self._hosts[0].network_id
            address = agent.addresses[1] if is_remote else local_address
            self._hosts.append(replace(info, name=agent.name, slots=agent.slots, address=address))

    def verify_hosts(
        self,
        config: Config,
        frameworks: Sequence[Framework],
        data_hash: str,
        signature: Signature | None = None,
    ) -> None:
        """Raises unless every host has this one's versions, data and model code.

        Each host makes up its data from `signature`, if there is one.
        """
        self._signature = signature
        local = requirements.fingerprint(config, frameworks) | {"the data's hash": data_hash}
        self._verified = config, list(frameworks), local
        self._compare_hosts()

    def require_shared_files(self) -> None:
        if apart := [agent.name for agent in self._agents if not self._shares_files(agent)]:
            raise InputError(
                f"Host {apart[0]} does not see this one's files, which a check of scripts needs. "
                "Run its workers on one host."
            )

    def has_gpus(self) -> bool:
        return any(host.gpus for host in self._hosts)

    def threads(self, config: Config) -> int:
        """The fewest threads that any worker gets in this layout."""
        return min(each.threads for each in place(config, self._hosts).places)

    def validate_layout(self, config: Config) -> list[str]:
        """Raises if the layout does not fit the hosts. Returns warnings."""
        if config.job_name:
            return busy_gpu_warnings(self._hosts, place_manual_task(config, self._hosts[0])[1])
        placement = place(config, self._hosts)
        if config.layout.device == "gpu" and not placement.gpus_shared:
            requirements.require_nccl(config)
        return busy_gpu_warnings(self._hosts, placement.places)

    def run(self, job: Job, reply_type: type[Reply], *, only_job: bool = False) -> JobResult[Reply]:
        """Runs the job to its end and validates its reply, or raises the workers' first error.

        A command's `only_job` may use the MPI session of mpirun, which serves Horovod only once.
        """
        try:
            running = self._launch(job, in_process=only_job and self._can_use_mpi(job.config))
            self.running = [running]
            supervise(self.running, self._signals, on_end=lambda _: None)
        finally:
            samples = self._stop(job)
        return self._result(running, reply_type, samples)

    def can_run_together(self, config: Config) -> bool:
        """An agent runs one job at a time, and only this host can be given a second agent.

        On a GPU, the two might not fit, or the card may admit only one process.
        """
        return len(self._agents) == 1 and config.layout.device == "cpu"

    def run_together(self, first: Job, second: Job, kind: type[Reply]) -> list[JobResult[Reply]]:
        """Runs two jobs at once. `second` may wait for files of `first` until that has ended."""
        other = copy.copy(self)
        other._agents = [AgentClient(self._agents[0].name, self._agents[0].slots)]
        with ExitStack() as stack:
            stack.callback(self._stop, first)
            stack.callback(other.shutdown)
            self.running = [leading := self._launch(first)]
            started = self._agents[0].local_agent.job
            assert started
            self.running.append(other._launch(replace(second, reference_scratch=started.scratch)))

            def on_end(ended: RunningJob) -> None:
                (self if ended is leading else other)._stop(ended.job)

            supervise(self.running, self._signals, on_end)
        return [self._result(each, kind, []) for each in self.running]

    def shutdown(self, last_message: object = None) -> None:
        """Closes every agent. `rpc.serve` returns `last_message` in the remote ones."""
        for agent in self._agents:
            agent.close(last_message)

    def _launch(self, job: Job, *, in_process: bool = False) -> RunningJob:
        if self._signals:  # The signal came too late to stop the previous job.
            raise KeyboardInterrupt
        self._reconnect()
        job, ranks = self._assign_ranks(job)
        self._start(job, ranks, in_process)
        return RunningJob(job, ranks)

    def _result(self, ended: RunningJob, kind: type[Reply], samples: list[Gpu]) -> JobResult[Reply]:
        reply = from_json(kind, ended.reply, f"The reply to a {ended.job.task} job")
        return JobResult(reply, self._layout(ended.job, samples), ended.lost)

    def _compare_hosts(self) -> None:
        assert self._verified
        config, frameworks, local = self._verified
        for agent in (agent for agent in self._agents if not self._shares_files(agent)):
            remote = agent.call(
                Agent.fingerprint,
                config,
                frameworks,
                local["the data's hash"],
                Path.cwd(),
                self._signature,
            )
            if key := next((key for key in local if remote.get(key) != local[key]), None):
                raise InputError(
                    f"Host {agent.name} differs from this one in {key}: {remote.get(key)} "
                    f"against {local[key]}. Make them the same."
                )

    def _reconnect(self) -> None:
        """Restarts the agents over SSH if an earlier job lost one."""
        broken = any(agent.broken for agent in self._agents)
        if broken and self._verified and self._verified[0].layout.hosts:
            try:
                self.connect(self._verified[0])
                self._compare_hosts()
            except InputError as error:
                self._agents[0].broken = True  # So that the next job tries again.
                raise WorkerLostError(str(error)) from None

    def _shares_files(self, agent: AgentClient) -> bool:
        return self._hosts[self._agents.index(agent)].filesystem_id == self._hosts[0].filesystem_id

    def _assign_ranks(self, job: Job) -> tuple[Job, RanksByAgent]:
        """Returns the job with its places filled in, and the ranks that each agent runs."""
        job = replace(job, launched_at=time.time())
        if job.config.job_name and job.task == "train":
            rank, places = place_manual_task(job.config, self._hosts[0])
            return replace(job, places=places), {self._agents[0]: [rank]}
        placement = place(job.config, self._hosts)
        places = []
        ranks: RanksByAgent = {}
        for rank, each in enumerate(placement.places):
            agent = self._agents[placement.host_indices[rank]]
            port = agent.call(Agent.reserve_port, each.address, timeout=job.rpc_timeout)
            places.append(replace(each, port=port))
            ranks.setdefault(agent, []).append(rank)
        return replace(job, places=places, gpus_shared=placement.gpus_shared), ranks

    def _start(self, job: Job, ranks: RanksByAgent, in_process: bool) -> None:
        method = Agent.run_in_process if in_process else Agent.start
        try:
            for agent in reversed(ranks):  # The local agent is last: in process, its call blocks.
                arguments = job, ranks[agent], self._shares_files(agent)
                agent.call(method, *arguments, timeout=job.rpc_timeout, wait=not in_process)
        except TwinrunError:
            for other in self._agents[1:] if in_process else ():  # They are stuck in an allreduce.
                other.broken = True
            raise

    def _stop(self, job: Job) -> list[Gpu]:
        """Stops every agent, copies the remote logs here, and returns the GPU samples."""
        samples = []
        for agent in self._agents:
            with suppress(TwinrunError):
                result = agent.call(Agent.stop, timeout=job.config.layout.timeout_seconds)
                samples += result.gpu_samples
                for name, text in result.logs.items():
                    with suppress(OSError), job.log(0).with_name(name).open("a") as log:
                        log.write(text)
        return samples

    def _layout(self, job: Job, samples: list[Gpu]) -> Layout:
        first = job.places[0]
        gpu = None
        if job.on_gpu:
            gpu = GpuUsage(
                name=next(card.name for card in self._hosts[0].gpus if card.uuid in first.gpus),
                shared=job.gpus_shared,
                utilization_percent=fmean(s.utilization for s in samples) if samples else None,
                peak_used_mb=max((sample.used_mb for sample in samples), default=None),
            )
        return Layout(
            threads=first.threads,
            cores_bound=bool(first.cores),
            hosts=list(dict.fromkeys(each.host for each in job.places)),
            device="gpu" if gpu else "cpu",
            gpu=gpu,
        )

    def _can_use_mpi(self, config: Config) -> bool:
        return (
            self.rank_info.launcher == "openmpi"
            and uses_horovod(config.framework, config.layout.workers)
            and requirements.interpreter(config, config.framework) == sys.executable
            and requirements.installed_for(config, config.framework).horovod_has("openmpi")
            and not config.restarts
        )
