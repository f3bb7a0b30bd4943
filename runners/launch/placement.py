"""Which host, interface, cores and GPU each process of a job gets."""

import os
import re
import socket
from dataclasses import dataclass, replace
from ipaddress import ip_address

from runners.launch.host_info import LOOPBACK, HostInfo, find_interface
from twinrun.shared.config.hosts import host_and_port
from twinrun.shared.config.schema import Config, is_asynchronous
from twinrun.shared.distributed.job import Place
from twinrun.shared.errors import InputError

_BUSY_PERCENT = 10
_BUSY_MB = 1024


@dataclass(frozen=True)
class Placement:
    """By rank, each process's place and the index of its host. Host 0 is the launcher's."""

    places: list[Place]
    host_indices: list[int]
    gpus_shared: bool


def place(config: Config, hosts: list[HostInfo]) -> Placement:
    """Fills the hosts' slots in order. `layout.device` must be `cpu` or `gpu`, not `auto`."""
    layout = config.layout
    mirrored = config.framework == "tf_mirrored"
    slots = [index for index, host in enumerate(hosts) for _ in range(host.slots)]
    indices = [0] * layout.workers if len(hosts) == 1 else slots[: layout.workers]
    if len(indices) < layout.workers:
        raise InputError(f"{layout.workers} workers need more than the {len(indices)} slots.")
    workers = [hosts[index] for index in indices]
    multi_host = len({host.network_id for host in workers}) > 1
    if mirrored and multi_host:
        raise InputError("tf_mirrored has all its replicas on one host. Use framework=tf.")
    gpus = _assign_gpus(config, workers) if layout.device == "gpu" else []
    servers = layout.servers if is_asynchronous(config.framework) else 0
    indices = ([0] if mirrored else indices) + [0] * servers
    places = []
    for rank, index in enumerate(indices):
        host = hosts[index]
        wanted = layout.interface or os.environ.get("HOROVOD_GLOO_IFACE") or host.address
        interface, address = find_interface(host, wanted) if multi_host else ("lo", LOOPBACK)
        local_rank = indices[:rank].count(index)
        threads = _threads(config, host, workers)
        # Binding pays only where the workers fill the host. Else two jobs would fight over a core.
        bind = not mirrored and indices.count(index) * threads == len(host.cores)
        shares_files = host.filesystem_id == hosts[0].filesystem_id
        places.append(
            Place(
                host=host.name,
                interface=interface,
                address=address,
                threads=threads,
                cores=host.cores[local_rank * threads :][:threads] if bind else [],
                gpus=list(dict.fromkeys(gpus)) if mirrored else gpus[rank : rank + 1],
                writes_files=rank == 0 or (local_rank == 0 and not shares_files),
            )
        )
    return Placement(places, indices, gpus_shared=len(set(gpus)) < len(gpus))


def place_manual_task(config: Config, local: HostInfo) -> tuple[int, list[Place]]:
    """This task's rank and every task's place, where `job_name` and `task_index` start one task."""
    assert config.worker_hosts and config.ps_hosts and config.task_index is not None
    places = []
    for host, port in map(host_and_port, config.worker_hosts + config.ps_hosts):
        try:
            places.append(Place(host=host, address=socket.gethostbyname(host), port=port))
        except OSError:
            raise InputError(f"{host} has no address. Check ps_hosts and worker_hosts.") from None
    rank = config.task_index + (config.layout.workers if config.job_name == "ps" else 0)
    interface, _ = find_interface(local, config.layout.interface or places[rank].address)
    threads = _threads(config, local, [local])
    on_gpu = config.layout.device == "gpu" and config.job_name == "worker"
    gpus = [_manual_gpu(config, local, places, rank)] if on_gpu else []
    return rank, [replace(each, interface=interface, threads=threads, gpus=gpus) for each in places]


def busy_gpu_warnings(hosts: list[HostInfo], places: list[Place]) -> list[str]:
    used = {uuid for each in places for uuid in each.gpus}
    warnings = (
        f"{gpu.name} on {host.name} is busy already: {gpu.utilization:.0f}% in "
        f"use, {gpu.used_mb:,.0f} MB taken. Speeds will suffer."
        for host in hosts
        for gpu in host.gpus
        if gpu.uuid in used and (gpu.utilization > _BUSY_PERCENT or gpu.used_mb > _BUSY_MB)
    )
    return list(dict.fromkeys(warnings))


def _threads(config: Config, host: HostInfo, workers: list[HostInfo]) -> int:
    preset = os.environ.get("OMP_NUM_THREADS", "")
    if config.layout.threads or re.fullmatch(r"[1-9]\d*", preset):
        return config.layout.threads or int(preset)
    # A launcher may have bound each rank to its share of the cores already.
    neighbours = [each for each in workers if each.network_id == host.network_id]
    cores = {core for each in neighbours for core in each.cores}
    return max(1, min(len(host.cores), len(cores) // len(neighbours)))


def _manual_gpu(config: Config, local: HostInfo, places: list[Place], rank: int) -> str:
    """The GPU of a worker started by hand. A host's workers take its GPUs in the order of rank."""
    if len(local.gpus) == 1 and os.environ.get("CUDA_VISIBLE_DEVICES"):
        return local.gpus[0].uuid  # The user chose it, and may have given the others their own.
    here = {places[rank].address, *(address for _, address in local.addresses)}
    neighbours = [
        index
        for index, each in enumerate(places[: config.layout.workers])
        if each.address in here or ip_address(each.address).is_loopback
    ]
    return _assign_gpus(config, [local] * len(neighbours))[neighbours.index(rank)]


def _assign_gpus(config: Config, workers: list[HostInfo]) -> list[str]:
    """The UUID of each worker's GPU, which is the least used one on its host."""
    mirrored = config.framework == "tf_mirrored"
    logical_devices = mirrored and config.layout.gpu_memory_mb  # All are cut from the first GPU.
    assigned: list[str] = []
    for host in workers:
        visible = [gpu.uuid for gpu in host.gpus]
        if not visible:
            raise InputError(
                f"layout.device=gpu, but host {host.name} shows no GPU. "
                "Check nvidia-smi and CUDA_VISIBLE_DEVICES, or set layout.device=cpu."
            )
        uuid = visible[0] if logical_devices else min(visible, key=assigned.count)
        if uuid in assigned and not (logical_devices if mirrored else config.layout.share_gpus):
            key = "gpu_memory_mb=N" if mirrored else "share_gpus=true"
            raise InputError(
                f"Host {host.name} has more workers than its {len(visible)} GPU(s). "
                f"Use fewer, share a card with layout.{key}, or set layout.device=cpu."
            )
        assigned.append(uuid)
    return assigned
