"""What a host has to offer a job."""

import ipaddress
import os
import socket
from pathlib import Path
from typing import TypedDict

import psutil

from runners.launch import gpus
from twinrun.shared.errors import InputError


class HostInfo(TypedDict):
    host: str
    network: str
    """Equal for processes that share a loopback."""
    files: str
    """Equal for processes that are sure to see the same files."""
    addresses: list[tuple[str, str]]
    """Each interface's name and IPv4 address."""
    cores: list[int]
    gpus: list[gpus.Gpu]


def local_host_info() -> HostInfo:
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    network, mounts = (Path("/proc/self/ns", kind).readlink() for kind in ("net", "mnt"))
    return HostInfo(
        host=socket.gethostname(),
        network=f"{boot} {network}",
        files=f"{boot} {network} {mounts}",
        addresses=own_addresses(),
        cores=sorted(os.sched_getaffinity(0)),
        gpus=gpus.visible(),
    )


def own_addresses() -> list[tuple[str, str]]:
    return [
        (name, each.address)
        for name, addresses in psutil.net_if_addrs().items()
        for each in addresses
        if each.family == socket.AF_INET
    ]


def is_this_host(host: str) -> bool:
    name, own = host.rpartition("@")[2], socket.gethostname()
    if name in (own, own.partition(".")[0]):
        return True
    try:
        return socket.gethostbyname(name) in {address for _, address in own_addresses()}
    except OSError:
        return False


def interface_of(info: HostInfo, wanted: str) -> tuple[str, str]:
    """The name and address of the first of `wanted`, names or subnets, that the host has."""
    for entry in map(str.strip, wanted.split(",")):
        for name, address in info["addresses"]:
            if entry == name or _holds(entry, address):
                return name, address
    present = ", ".join(f"{name} ({address})" for name, address in info["addresses"])
    raise InputError(
        f"Host {info['host']} has no interface {wanted}, only {present}. "
        "Set layout.interface to names or a subnet that every host has."
    )


def _holds(subnet: str, address: str) -> bool:
    try:
        return ipaddress.ip_address(address) in ipaddress.ip_network(subnet, strict=False)
    except ValueError:
        return False
