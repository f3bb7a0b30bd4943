"""Hosts as a config names them, and the worker count that follows from them."""

import re
from dataclasses import replace
from pathlib import Path

from twinrun.shared.config.schema import Config, LayoutConfig, is_asynchronous
from twinrun.shared.errors import InputError

TASK_KEYS = ("ps_hosts", "worker_hosts", "job_name", "task_index")
_ENTRY = re.compile(
    r"(?P<host>\w[\w.@-]*)(?:(?:\s*:\s*|\s+slots\s*=\s*)(?P<slots>\d+))?(?:\s+max[_-]slots=\d+)?",
    re.IGNORECASE,
)


def slots_by_host(hosts: str) -> dict[str, int]:
    """Parses `a:2,b:2`, or a hostfile with `a slots=2` or `a:2` lines. A bare name is one slot."""
    entries = hosts.split(",")
    if Path(hosts).is_absolute():
        try:
            lines = Path(hosts).read_text(encoding="utf-8-sig").splitlines()
        except (OSError, UnicodeDecodeError) as error:
            raise InputError(f"Cannot read layout.hosts as UTF-8 text: {error}") from None
        entries = [line.partition("#")[0] for line in lines]
    slots: dict[str, int] = {}
    for entry in filter(None, map(str.strip, entries)):
        found = _ENTRY.fullmatch(entry)
        if not found or not (count := int(found["slots"] or 1)):
            raise InputError(
                f"layout.hosts has {entry!r}. Write a:2,b:2, or name a file with lines such as "
                "`a slots=2`."
            )
        _require_host_name("layout.hosts", found["host"].rpartition("@")[2])
        slots[found["host"]] = slots.get(found["host"], 0) + count
    if not slots:
        raise InputError(f"layout.hosts={hosts} names no host. Write a:2,b:2.")
    return slots


def host_and_port(address: str) -> tuple[str, int]:
    found = re.fullmatch(r"([\w.-]+):(\d{1,5})", address.strip())
    if not found or not 0 < int(found[2]) < 2**16:
        raise InputError(f"{address!r} in ps_hosts or worker_hosts must be HOST:PORT.")
    _require_host_name("ps_hosts or worker_hosts", found[1])
    return found[1], int(found[2])


def _require_host_name(key: str, host: str) -> None:
    try:
        host.encode("idna")  # The socket module would fail on the same call.
    except UnicodeError:
        raise InputError(
            f"{host[:70]!r} in {key} is no host name. Write 1 to 63 characters between its dots."
        ) from None


def with_workers(config: Config, workers_given: bool, launched: int | None) -> Config:
    """Takes the worker count from the launcher, the tasks' addresses or the hosts."""
    layout = config.layout
    source = None
    if any(getattr(config, key) is not None for key in TASK_KEYS):
        layout = _task_layout(config, launched)
        source = "worker_hosts names"
    elif launched is not None:
        layout = replace(layout, workers=launched, hosts=None)
        source = "the launcher started"
    elif layout.hosts:
        slots = sum(slots_by_host(layout.hosts).values())
        layout = replace(layout, workers=min(layout.workers, slots) if workers_given else slots)
        source = "layout.hosts has slots for"
    if workers_given and layout.workers != config.layout.workers:
        raise InputError(
            f"layout.workers={config.layout.workers}, but {source} {layout.workers}. "
            f"Set layout.workers={layout.workers}, or leave it out."
        )
    return replace(config, layout=layout)


def _task_layout(config: Config, launched: int | None) -> LayoutConfig:
    """The layout of a parameter-server job whose tasks are started by hand."""
    workers, servers = config.worker_hosts, config.ps_hosts
    if not workers or not servers or not config.job_name or config.task_index is None:
        raise InputError(f"A task started by hand needs all of {', '.join(TASK_KEYS)}.")
    if not is_asynchronous(config.framework) or launched or config.layout.hosts:
        raise InputError(
            "job_name starts one task of framework=tf_ps or torch_ps, with no launcher and no "
            "layout.hosts."
        )
    if len(set(map(host_and_port, workers + servers))) < len(workers + servers):
        raise InputError(
            "ps_hosts and worker_hosts repeat an address. Give each task its own port."
        )
    tasks = len(servers if config.job_name == "ps" else workers)
    if config.task_index >= tasks:
        raise InputError(
            f"task_index={config.task_index}, but {config.job_name}_hosts names {tasks}. "
            "Count from 0."
        )
    return replace(config.layout, workers=len(workers), servers=len(servers))
