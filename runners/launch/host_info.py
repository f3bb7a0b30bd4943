"""A host's name, network interfaces, cores and GPUs."""

import csv
import os
import shutil
import socket
import subprocess
from contextlib import suppress
from dataclasses import dataclass
from ipaddress import ip_address, ip_network
from pathlib import Path

import psutil

from twinrun.shared.errors import InputError

LOOPBACK = "127.0.0.1"
_GPU_FIELDS = "index,uuid,name,memory.used,utilization.gpu"


@dataclass(frozen=True)
class Gpu:
    """A GPU and its load at one moment. `utilization` is in percent."""

    uuid: str
    name: str
    used_mb: float
    utilization: float


@dataclass(frozen=True)
class HostInfo:
    """An agent's host. Under an external launcher, each rank counts as a host of one slot."""

    name: str
    network_id: str
    """Equal for processes that share a loopback."""
    filesystem_id: str
    """Equal for processes that are sure to see the same files."""
    addresses: list[tuple[str, str]]
    """Each interface's name and IPv4 address."""
    cores: list[int]
    gpus: list[Gpu]
    slots: int = 1
    address: str = LOOPBACK
    """The host's end of its connection to the launcher, which picks the default interface."""


def local_host_info() -> HostInfo:
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    network, mounts = (Path("/proc/self/ns", kind).readlink() for kind in ("net", "mnt"))
    return HostInfo(
        name=socket.gethostname(),
        network_id=f"{boot} {network}",
        filesystem_id=f"{boot} {network} {mounts}",
        addresses=local_addresses(),
        cores=sorted(os.sched_getaffinity(0)),
        gpus=visible_gpus(),
    )


def local_addresses() -> list[tuple[str, str]]:
    return [
        (name, each.address)
        for name, addresses in psutil.net_if_addrs().items()
        for each in addresses
        if each.family == socket.AF_INET
    ]


def is_this_host(host: str) -> bool:
    name = host.rpartition("@")[2]
    if name in (socket.gethostname(), socket.gethostname().partition(".")[0]):
        return True
    try:
        return socket.gethostbyname(name) in {address for _, address in local_addresses()}
    except OSError:
        return False


def find_interface(info: HostInfo, wanted: str) -> tuple[str, str]:
    """The name and address of the first of `wanted`, names or subnets, that the host has."""
    for entry in map(str.strip, wanted.split(",")):
        for name, address in info.addresses:
            with suppress(ValueError):  # The entry is another interface's name.
                if entry == name or ip_address(address) in ip_network(entry, strict=False):
                    return name, address
    present = ", ".join(f"{name} ({address})" for name, address in info.addresses)
    raise InputError(
        f"Host {info.name} has no interface {wanted}, only {present}. "
        "Set layout.interface to names or a subnet that every host has."
    )


def visible_gpus() -> list[Gpu]:
    """The GPUs that `CUDA_VISIBLE_DEVICES` allows, in its order. Slurm sets that variable too."""
    wanted = os.environ.get("CUDA_VISIBLE_DEVICES")
    if wanted in ("", "-1") or not shutil.which("nvidia-smi"):
        return []
    query = ["nvidia-smi", f"--query-gpu={_GPU_FIELDS}", "--format=csv,noheader,nounits"]
    listing = subprocess.run(query, capture_output=True, text=True)
    rows = [] if listing.returncode else listing.stdout.strip().splitlines()
    by_index = {
        index: Gpu(uuid=uuid, name=name, used_mb=_number(used), utilization=_number(utilization))
        for index, uuid, name, used, utilization in csv.reader(rows, skipinitialspace=True)
    }
    if wanted is None:
        return list(by_index.values())
    chosen = []
    for entry in map(str.strip, wanted.split(",")):
        by_uuid = (gpu for gpu in by_index.values() if entry and gpu.uuid.startswith(entry))
        gpu = by_index.get(entry) or next(by_uuid, None)
        if entry.startswith("MIG-"):
            gpu = Gpu(uuid=entry, name="MIG instance", used_mb=0, utilization=0)
        if gpu is None:  # CUDA too stops at the first unknown entry.
            break
        chosen.append(gpu)
    return chosen


def _number(text: str) -> float:
    return float(text) if text.replace(".", "").isdigit() else 0.0  # Such as `[N/A]`.
