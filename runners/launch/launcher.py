"""Runs jobs on the workers of a layout.

A command's logic runs in one process only. It has a link to an agent on each host, which starts
the workers there. Under an outside launcher that process is rank 0, and every other rank is a
agent.
"""

import dataclasses
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any, Generic, TypeVar

from runners.launch import rendezvous, requirements
from runners.launch.channel import patience
from runners.launch.host_info import is_this_host
from runners.launch.links import Link, RemoteLink, over_ssh
from runners.launch.placement import Host, Placement, busy_gpus, place, place_by_hand
from runners.launch.supervision import await_outcomes
from twinrun.shared.config.hosts import slots_by_host
from twinrun.shared.config.schema import Config, Framework, uses_horovod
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
    def __init__(self, rank_info: RankInfo) -> None:
        self.rank_info = rank_info
        self.external_size = rank_info.size if rank_info.launcher else None
        """The world size, if horovodrun, mpirun, srun or torchrun started this command."""
        self._links: list[Link] = [
            Link(),
            *(rendezvous.gather_followers(rank_info) if rank_info.size > 1 else ()),
        ]
        self._hosts: list[Host] = []
        self._signals: list[int] = []
        self._vetted: tuple[Config, Sequence[Framework], dict[str, Any]] | None = None

    def connect(self, config: Config) -> None:
        """Reaches every host, and learns what it has."""
        if config.layout.hosts:
            slots = slots_by_host(config.layout.hosts)
            own = list(filter(is_this_host, slots))
            if not own:
                raise InputError(
                    f"layout.hosts names {', '.join(slots)}, and this host is not among them. "
                    "Run the command on one of those: it keeps the run folder."
                )
            for link in self._links:
                link.close()
            self._links = [Link(sum(map(slots.pop, own)), own[0])]
            for name, count in slots.items():
                self._links.append(over_ssh(name, count, config.layout))
        ours = [link.addresses[0] for link in self._links if link.addresses]
        ours = [address for address in ours if address != "127.0.0.1"] or ["127.0.0.1"]
        self._hosts = [
            Host(link.host_info(), link.slots, (link.addresses[1:] or ours)[0])
            for link in self._links
        ]
        for index, host in enumerate(self._hosts):  # A rank beside the command shares its address.
            if host.info["network"] == self._hosts[0].info["network"]:
                self._hosts[index] = replace(host, seen_at=ours[0])

    def vet(self, config: Config, frameworks: Sequence[Framework], data_sha256: str) -> None:
        """Every other host must have this one's versions, data and model code."""
        ours = requirements.fingerprint(config, frameworks) | {"the data's hash": data_sha256}
        self._vetted = config, frameworks, ours
        self._vet_others()

    def has_gpus(self) -> bool:
        return any(host.info["gpus"] for host in self._hosts)

    def threads(self, config: Config) -> int:
        return min(each.threads for each in place(config, self._hosts).places)

    def rehearse(self, config: Config) -> list[str]:
        """Raises if the layout does not fit the hosts. Gives warnings."""
        if config.job_name:
            return busy_gpus(self._hosts, place_by_hand(config, self._hosts[0].info)[1])
        placement = place(config, self._hosts)
        if config.layout.device == "gpu" and not placement.gpus_shared:
            requirements.require_nccl(config)
        return busy_gpus(self._hosts, placement.places)

    def run(self, job: Job, reply_type: type[Reply], *, only_job: bool = False) -> JobResult[Reply]:
        """Runs the job to its end and validates its reply, or raises the workers' first error."""
        if self._signals:  # It came too late to stop the job before this one.
            raise KeyboardInterrupt
        self._mend_links()
        try:
            job, ranks = self._placed(job)
            self._start(job, ranks, in_process=only_job and self._can_use_mpi(job))
            links = {self._links[index]: ranks[index] for index in ranks}
            first, *lost = await_outcomes(job, links, self._signals)
        finally:
            samples = self._stop(job)
        reply = from_json(reply_type, first.value, f"The reply to a {job.task} job")
        return JobResult(reply, self._layout(job, samples), [each.value for each in lost])

    def dismiss(self, parting: Any = None) -> None:
        for link in self._links:
            link.close(parting)

    def _vet_others(self) -> None:
        assert self._vetted
        config, frameworks, ours = self._vetted
        for index, link in enumerate(self._links):
            if self._away(index):
                theirs = link.call("vet", dataclasses.asdict(config), list(frameworks))
                for what in (what for what in ours if theirs.get(what) != ours[what]):
                    raise InputError(
                        f"Host {link.name} differs from this one in {what}: {theirs.get(what)} "
                        f"against {ours[what]}. Make them the same."
                    )

    def _mend_links(self) -> None:
        if self._vetted and self._vetted[0].layout.hosts and any(k.broken for k in self._links):
            try:
                self.connect(self._vetted[0])
                self._vet_others()
            except InputError as error:
                self._links[0].broken = True
                raise WorkerLostError(str(error)) from None

    def _away(self, index: int) -> bool:
        return self._hosts[index].info["files"] != self._hosts[0].info["files"]

    def _placed(self, job: Job) -> tuple[Job, dict[int, list[int]]]:
        """The job with its places, and each agent's ranks."""
        job = replace(job, launched_at=time.time())
        if job.config.job_name and job.task == "train":
            rank, places = place_by_hand(job.config, self._hosts[0].info)
            return replace(job, places=places), {0: [rank]}
        found: Placement = place(job.config, self._hosts)
        places, ranks = [], dict[int, list[int]]()
        for rank, (each, index) in enumerate(zip(found.places, found.agents, strict=True)):
            port = self._links[index].call("reserve", each.address, seconds=patience(job))
            places.append(replace(each, port=port))
            ranks.setdefault(index, []).append(rank)
        return replace(job, places=places, gpus_shared=found.gpus_shared), ranks

    def _start(self, job: Job, ranks: dict[int, list[int]], in_process: bool) -> None:
        for index in sorted(ranks, reverse=True):
            link, order = self._links[index], (job.as_json(), ranks[index], self._away(index))
            if in_process and isinstance(link, RemoteLink):
                link.tell("work_here", *order)
            elif in_process:
                self._work_here(order)
            else:
                link.call("start", *order, seconds=patience(job))

    def _work_here(self, order: tuple[Any, ...]) -> None:
        try:
            self._links[0].call("work_here", *order)
        except TwinrunError:
            for link in self._links[1:]:  # They are in an allreduce, and will not answer.
                link.broken = True
            raise

    def _stop(self, job: Job) -> list[dict[str, Any]]:
        samples = []
        for link in self._links:
            with suppress(TwinrunError):
                left = link.call("stop", seconds=job.config.layout.timeout_seconds)
                samples += left["gpu_samples"]
                for name, text in left["logs"].items():
                    with suppress(OSError), job.log(0).with_name(name).open("a") as log:
                        log.write(text)
        return samples

    def _layout(self, job: Job, samples: list[dict[str, Any]]) -> Layout:
        first = job.places[0]
        gpu = None
        if job.on_gpu:
            cards = self._hosts[0].info["gpus"]
            gpu = GpuUsage(
                name=next(card["name"] for card in cards if card["uuid"] in first.gpus),
                shared=job.gpus_shared,
                utilization_percent=fmean(s["utilization"] for s in samples) if samples else None,
                peak_used_mb=max((sample["used_mb"] for sample in samples), default=None),
            )
        return Layout(
            threads=first.threads,
            cores_bound=bool(first.cores),
            hosts=list(dict.fromkeys(each.host for each in job.places)),
            device="gpu" if gpu else "cpu",
            gpu=gpu,
        )

    def _can_use_mpi(self, job: Job) -> bool:
        config = job.config
        horovod = requirements.installed_for(config, config.framework).versions.get("horovod", "")
        return (
            self.rank_info.launcher == "openmpi"
            and uses_horovod(config.framework, config.layout.workers)
            and requirements.interpreter(config, config.framework) == sys.executable
            and "openmpi" in horovod
            and not config.restarts
        )
