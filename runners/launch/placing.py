"""Which host, interface, cores and GPU each process of a job gets."""

import os
import re
import socket
from collections import Counter
from dataclasses import dataclass, replace

from runners.launch.survey import Survey, interface_of
from shared.config.hosts import host_and_port
from shared.config.schema import Config, is_asynchronous
from shared.errors import InputError
from shared.job import Place

_BUSY_PERCENT, _BUSY_MB = 10, 1024


@dataclass(frozen=True)
class Host:
    """A station, as placing sees it. Under a launcher, one host has several."""

    survey: Survey
    slots: int
    seen_at: str = "127.0.0.1"
    """Its address on the connection between it and the command."""


@dataclass(frozen=True)
class Placement:
    places: list[Place]
    stations: list[int]
    """By rank. Station 0 is the command's own."""
    gpus_shared: bool = False


def place(config: Config, hosts: list[Host]) -> Placement:
    """`layout.device` is `cpu` or `gpu` by now."""
    layout, mirrored = config.layout, config.framework == "tf_mirrored"
    stations = [index for index, host in enumerate(hosts) for _ in range(host.slots)]
    stations = [0] * layout.workers if len(hosts) == 1 else stations[: layout.workers]
    if len(stations) < layout.workers:
        raise InputError(f"{layout.workers} workers need more than the {len(stations)} slots.")
    surveys = [hosts[index].survey for index in stations]
    apart = len({survey["network"] for survey in surveys}) > 1
    if mirrored and apart:
        raise InputError("tf_mirrored has all its replicas on one host. Use framework=tf.")
    cards, shared = _cards(config, surveys) if layout.device == "gpu" else ([], False)
    threads = [_threads(config, survey, surveys) for survey in surveys]
    servers = layout.servers if is_asynchronous(config.framework) else 0
    stations, places = ([0] if mirrored else stations) + [0] * servers, []
    for rank, index in enumerate(stations):
        host, works = hosts[index], rank < layout.workers
        wanted = layout.interface or os.environ.get("HOROVOD_GLOO_IFACE") or host.seen_at
        interface, address = interface_of(host.survey, wanted) if apart else ("lo", "127.0.0.1")
        away = host.survey["files"] != hosts[0].survey["files"]
        before, count = stations[:rank].count(index), threads[rank if works else 0]
        # Binding pays only where the workers fill the host. Else two jobs would fight over a core.
        fills = stations.count(index) * count == len(host.survey["cores"])
        places.append(
            Place(
                host=host.survey["host"],
                interface=interface,
                address=address,
                threads=count,
                cores=host.survey["cores"][before * count :][:count]
                if fills and not mirrored
                else [],
                gpus=list(dict.fromkeys(cards)) if mirrored else cards[rank : rank + 1],
                keeps_files=rank == 0 or (away and not before),
            )
        )
    return Placement(places, stations, shared)


def place_by_hand(config: Config, here: Survey) -> tuple[int, list[Place]]:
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
        f"{gpu['name']} on {host.survey['host']} is busy already: {gpu['utilization']:.0f}% in "
        f"use, {gpu['used_mb']:,.0f} MB taken. Speeds will suffer."
        for host in hosts
        for gpu in host.survey["gpus"]
        if gpu["uuid"] in used and (gpu["utilization"] > _BUSY_PERCENT or gpu["used_mb"] > _BUSY_MB)
    )
    return list(dict.fromkeys(warnings))


def _threads(config: Config, own: Survey, workers: list[Survey]) -> int:
    preset = os.environ.get("OMP_NUM_THREADS", "")
    if config.layout.threads or re.fullmatch(r"[1-9]\d*", preset):
        return config.layout.threads or int(preset)
    # A launcher may have bound each rank to its share of the cores already.
    neighbours = [survey for survey in workers if survey["network"] == own["network"]]
    cores = {core for survey in neighbours for core in survey["cores"]}
    return max(1, min(len(own["cores"]), len(cores) // len(neighbours)))


def _cards(config: Config, workers: list[Survey]) -> tuple[list[str], bool]:
    """Each worker's GPU, and whether any is shared."""
    layout, taken, cards = config.layout, Counter[str](), []
    cut = config.framework == "tf_mirrored" and layout.gpu_memory_mb
    for survey in workers:
        visible = [gpu["uuid"] for gpu in survey["gpus"]]
        if not visible:
            raise InputError(
                f"layout.device=gpu, but host {survey['host']} shows no GPU. "
                "Check nvidia-smi and CUDA_VISIBLE_DEVICES, or set layout.device=cpu."
            )
        card = visible[0] if cut else min(visible, key=taken.__getitem__)
        if taken[card] and not cut and (config.framework == "tf_mirrored" or not layout.share_gpus):
            key = "gpu_memory_mb=N" if config.framework == "tf_mirrored" else "share_gpus=true"
            raise InputError(
                f"Host {survey['host']} has more workers than its {len(visible)} GPU(s). "
                f"Use fewer, share a card with layout.{key}, or set layout.device=cpu."
            )
        taken[card] += 1
        cards.append(card)
    return cards, max(taken.values()) > 1
