"""A host's name, network interfaces, cores and GPUs."""

import ipaddress
import os
import socket
from dataclasses import dataclass
from pathlib import Path

import psutil

from runners.launch import gpus
from twinrun.shared.errors import InputError

LOOPBACK = "127.0.0.1"


@dataclass(frozen=True)
class HostInfo:
    """What an agent reports about its host."""

    name: str
    network_id: str
    """Equal for processes that share a loopback."""
    filesystem_id: str
    """Equal for processes that are sure to see the same files."""
    addresses: list[tuple[str, str]]
    """Each interface's name and IPv4 address."""
    cores: list[int]
    gpus: list[gpus.Gpu]


def local_host_info() -> HostInfo:
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    network, mounts = (Path("/proc/self/ns", kind).readlink() for kind in ("net", "mnt"))
    return HostInfo(
        name=socket.gethostname(),
        network_id=f"{boot} {network}",
        filesystem_id=f"{boot} {network} {mounts}",
        addresses=local_addresses(),
        cores=sorted(os.sched_getaffinity(0)),
        gpus=gpus.visible(),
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
            if entry == name or _subnet_contains(entry, address):
                return name, address
    present = ", ".join(f"{name} ({address})" for name, address in info.addresses)
    raise InputError(
        f"Host {info.name} has no interface {wanted}, only {present}. "
        "Set layout.interface to names or a subnet that every host has."
    )


def _subnet_contains(subnet: str, address: str) -> bool:
    try:
        return ipaddress.ip_address(address) in ipaddress.ip_network(subnet, strict=False)
    except ValueError:
        return False
