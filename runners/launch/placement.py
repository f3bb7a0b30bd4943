"""Which host, interface, cores and GPU each process of a job gets."""

import os
import re
import socket
from collections import Counter
from dataclasses import dataclass, replace

from runners.launch.host_info import HostInfo, interface_of
from twinrun.shared.config.hosts import host_and_port
from twinrun.shared.config.schema import Config, is_asynchronous
from twinrun.shared.distributed.job import Place
from twinrun.shared.errors import InputError

_BUSY_PERCENT, _BUSY_MB = 10, 1024


@dataclass(frozen=True)
class Host:
    """An agent, as placing sees it. Under a launcher, one host has several."""

    info: HostInfo
    slots: int
    seen_at: str = "127.0.0.1"
    """Its address on the connection between it and the command."""


@dataclass(frozen=True)
class Placement:
    places: list[Place]
    agents: list[int]
    """By rank. Agent 0 is the command's own."""
    gpus_shared: bool = False


def place(config: Config, hosts: list[Host]) -> Placement:
    """`layout.device` is `cpu` or `gpu` by now."""
    layout, mirrored = config.layout, config.framework == "tf_mirrored"
    agents = [index for index, host in enumerate(hosts) for _ in range(host.slots)]
    agents = [0] * layout.workers if len(hosts) == 1 else agents[: layout.workers]
    if len(agents) < layout.workers:
        raise InputError(f"{layout.workers} workers need more than the {len(agents)} slots.")
    infos = [hosts[index].info for index in agents]
    apart = len({info["network"] for info in infos}) > 1
    if mirrored and apart:
        raise InputError("tf_mirrored has all its replicas on one host. Use framework=tf.")
    cards, shared = _cards(config, infos) if layout.device == "gpu" else ([], False)
    threads = [_threads(config, info, infos) for info in infos]
    servers = layout.servers if is_asynchronous(config.framework) else 0
    agents, places = ([0] if mirrored else agents) + [0] * servers, []
    for rank, index in enumerate(agents):
        host, works = hosts[index], rank < layout.workers
        wanted = layout.interface or os.environ.get("HOROVOD_GLOO_IFACE") or host.seen_at
        interface, address = interface_of(host.info, wanted) if apart else ("lo", "127.0.0.1")
        away = host.info["files"] != hosts[0].info["files"]
        before, count = agents[:rank].count(index), threads[rank if works else 0]
        # Binding pays only where the workers fill the host. Else two jobs would fight over a core.
        fills = agents.count(index) * count == len(host.info["cores"])
        places.append(
            Place(
                host=host.info["host"],
                interface=interface,
                address=address,
                threads=count,
                cores=host.info["cores"][before * count :][:count]
                if fills and not mirrored
                else [],
                gpus=list(dict.fromkeys(cards)) if mirrored else cards[rank : rank + 1],
                keeps_files=rank == 0 or (away and not before),
            )
        )
    return Placement(places, agents, shared)


def place_by_hand(config: Config, here: HostInfo) -> tuple[int, list[Place]]:
    """This task's rank, and every task's place."""
    assert config.worker_hosts and config.ps_hosts and config.task_index is not None
    places = []
    for host, port in map(host_and_port, config.worker_hosts + config.ps_hosts):
        try:
            places.append(Place(host=host, address=socket.gethostbyname(host), port=port))
        except OSError:
            raise InputError(f"{host} has no address. Check ps_hosts and worker_hosts.") from None
    rank = config.task_index + (config.layout.workers if config.job_name == "ps" else 0)
    alone = config.on(config.framework, workers=1)
    on_gpu = config.layout.device == "gpu" and config.job_name == "worker"
    own = {
        "interface": interface_of(here, config.layout.interface or places[rank].address)[0],
        "threads": _threads(alone, here, [here]),
    }
    cards = _cards(alone, [here])[0] if on_gpu else []
    return rank, [replace(each, **own, gpus=cards) for each in places]  # type: ignore[arg-type]


def busy_gpus(hosts: list[Host], places: list[Place]) -> list[str]:
    used = {uuid for each in places for uuid in each.gpus}
    warnings = (
        f"{gpu['name']} on {host.info['host']} is busy already: {gpu['utilization']:.0f}% in "
        f"use, {gpu['used_mb']:,.0f} MB taken. Speeds will suffer."
        for host in hosts
        for gpu in host.info["gpus"]
        if gpu["uuid"] in used and (gpu["utilization"] > _BUSY_PERCENT or gpu["used_mb"] > _BUSY_MB)
    )
    return list(dict.fromkeys(warnings))


def _threads(config: Config, own: HostInfo, workers: list[HostInfo]) -> int:
    preset = os.environ.get("OMP_NUM_THREADS", "")
    if config.layout.threads or re.fullmatch(r"[1-9]\d*", preset):
        return config.layout.threads or int(preset)
    # A launcher may have bound each rank to its share of the cores already.
    neighbours = [info for info in workers if info["network"] == own["network"]]
    cores = {core for info in neighbours for core in info["cores"]}
    return max(1, min(len(own["cores"]), len(cores) // len(neighbours)))


def _cards(config: Config, workers: list[HostInfo]) -> tuple[list[str], bool]:
    """Each worker's GPU, and whether any is shared."""
    layout, taken, cards = config.layout, Counter[str](), []
    cut = config.framework == "tf_mirrored" and layout.gpu_memory_mb
    for info in workers:
        visible = [gpu["uuid"] for gpu in info["gpus"]]
        if not visible:
            raise InputError(
                f"layout.device=gpu, but host {info['host']} shows no GPU. "
                "Check nvidia-smi and CUDA_VISIBLE_DEVICES, or set layout.device=cpu."
            )
        card = visible[0] if cut else min(visible, key=taken.__getitem__)
        if taken[card] and not cut and (config.framework == "tf_mirrored" or not layout.share_gpus):
            key = "gpu_memory_mb=N" if config.framework == "tf_mirrored" else "share_gpus=true"
            raise InputError(
                f"Host {info['host']} has more workers than its {len(visible)} GPU(s). "
                f"Use fewer, share a card with layout.{key}, or set layout.device=cpu."
            )
        taken[card] += 1
        cards.append(card)
    return cards, max(taken.values()) > 1
