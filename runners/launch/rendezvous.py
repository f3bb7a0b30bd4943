"""How the ranks of an outside launcher find rank 0, which runs the command."""

import hashlib
import json
import os
import re
import secrets
import socket
import time
import urllib.error
import urllib.request
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import Any

from runners.launch.channel import Channel, ChannelError
from runners.launch.host_info import own_addresses
from runners.launch.links import RemoteLink
from twinrun.shared.distributed.rank import RankInfo
from twinrun.shared.errors import RunError

_PATIENCE_SECONDS, _HANDSHAKE_SECONDS = 300, 5
_LOOPBACK = "127.0.0.1"


@dataclass(frozen=True)
class _Invitation:
    hosts: list[str]
    ports: list[int]
    token: str
    """Tells this job from another. It is no protection."""


def gather_followers(rank_info: RankInfo) -> list[RemoteLink]:
    """On rank 0. By rank."""
    agreed, own = _agreed(rank_info), _LOOPBACK if rank_info.one_host else ""
    with _listening(own, agreed.ports if agreed else [0], rank_info.size) as listener:
        hosts = [address for _, address in own_addresses() if address != _LOOPBACK]
        port, token = listener.getsockname()[1], secrets.token_hex(8)
        invitation = agreed or _Invitation([own] if own else hosts, [port], token)
        if not agreed:
            _BROADCASTS[str(rank_info.launcher)](
                rank_info, json.dumps(vars(invitation)).encode().hex()
            )
        links: dict[int, RemoteLink] = {}
        listener.settimeout(_PATIENCE_SECONDS)
        while missing := sorted(set(range(1, rank_info.size)) - links.keys()):
            try:
                links |= _admit(listener.accept()[0], invitation.token)
            except TimeoutError:
                raise RunError(
                    f"Rank {missing[0]} of {rank_info.launcher} never arrived."
                ) from None
    return [links[rank] for rank in sorted(links)]


def find_leader(rank_info: RankInfo) -> Channel:
    invitation = _agreed(rank_info) or _Invitation(
        **json.loads(bytes.fromhex(_BROADCASTS[str(rank_info.launcher)](rank_info, "")))
    )
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while time.monotonic() < deadline:
        for address in ((host, port) for host in invitation.hosts for port in invitation.ports):
            with (
                suppress(OSError, ChannelError, ValueError),
                socket.create_connection(address, _HANDSHAKE_SECONDS) as connection,
            ):
                channel = _channel(connection)
                if channel.receive(_HANDSHAKE_SECONDS) == invitation.token:
                    channel.send(rank_info.rank)
                    connection.detach()
                    return channel
        time.sleep(0.1)
    raise RunError(f"Rank {rank_info.rank} cannot reach rank 0 at {', '.join(invitation.hosts)}.")


def _listening(address: str, ports: list[int], backlog: int) -> socket.socket:
    for port in ports[:-1]:
        with suppress(OSError):
            return socket.create_server((address, port), backlog=backlog)
    return socket.create_server((address, ports[-1]), backlog=backlog)


def _channel(connection: socket.socket) -> Channel:
    connection.settimeout(None)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return Channel(connection.fileno(), connection.fileno())


def _admit(connection: socket.socket, token: str) -> dict[int, RemoteLink]:
    with ExitStack() as owns, suppress(ChannelError, ValueError, TypeError):
        channel = _channel(owns.enter_context(connection))
        channel.send(token)
        rank = int(channel.receive(_HANDSHAKE_SECONDS))
        link = RemoteLink(channel, owns.pop_all(), 1, None)
        link.addresses = [connection.getsockname()[0], connection.getpeername()[0]]
        return {rank: link}
    return {}


def _agreed(rank_info: RankInfo) -> _Invitation | None:
    """These launchers pass no messages, but name rank 0's host. The ports follow from the job."""
    if rank_info.launcher == "srun":
        host = first_node(os.environ["SLURM_STEP_NODELIST"])
        names = "SLURM_CLUSTER_NAME", "SLURM_JOB_ID", "SLURM_STEP_ID"
    elif rank_info.launcher == "torchrun":
        host = os.environ.get("MASTER_ADDR", _LOOPBACK)
        names = "TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT", "MASTER_PORT"
    else:
        return None
    digest = hashlib.sha256(repr([os.environ.get(name) for name in names]).encode()).digest()
    ports = [20_000 + int.from_bytes(digest[at : at + 2]) % 12_000 for at in range(0, 8, 2)]
    return _Invitation([_LOOPBACK if rank_info.one_host else host], ports, digest.hex())


def first_node(nodes: str) -> str:
    """Of a Slurm list such as `gpu[03-05,9],cpu1`."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", nodes).partition(",")[0]


def _by_horovodrun(rank_info: RankInfo, text: str) -> str:
    """Through the key-value store that `horovodrun --gloo` serves for its rendezvous."""
    host, port = (os.environ[f"HOROVOD_GLOO_RENDEZVOUS_{part}"] for part in ("ADDR", "PORT"))
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def request(method: str, rank: int, body: bytes | None = None) -> str:
        url = f"http://{host}:{port}/twinrun/{rank}"
        with opener.open(urllib.request.Request(url, body, method=method), timeout=30) as response:
            return str(response.read().decode())

    for rank in range(1, rank_info.size) if text else ():
        request("PUT", rank, text.encode())
    while not text:
        with suppress(urllib.error.HTTPError):
            text = request("GET", rank_info.rank)
            request("DELETE", rank_info.rank)  # The same ranks may run another command.
        time.sleep(0.05)
    return text


def _by_open_mpi(rank_info: RankInfo, text: str) -> str:
    """A slot can start MPI only once, and this is that once."""
    os.environ.setdefault("MPI4PY_MPIABI", "openmpi")
    import mpi4py

    mpi4py.rc.finalize = False  # After a failure it would wait for ranks that never come.
    from mpi4py import MPI

    _leaving.append(MPI.Finalize)
    return str(MPI.COMM_WORLD.bcast(text))


def _by_pmi(rank_info: RankInfo, text: str) -> str:
    """MPICH's and Intel MPI's launcher speaks PMI-1 on a socket, so no MPI library is needed."""
    if "PMI_FD" not in os.environ:
        raise RunError("This MPI launcher offers no PMI_FD. Start it without -pmi-port.")
    with socket.socket(fileno=os.dup(int(os.environ["PMI_FD"]))) as pmi, pmi.makefile("rw") as line:

        def ask(request: str) -> dict[str, str]:
            print(f"cmd={request}", file=line, flush=True)
            return dict(word.partition("=")[::2] for word in line.readline().split())

        ask("init pmi_version=1 pmi_subversion=1")
        key = f"kvsname={ask('get_my_kvsname')['kvsname']} key=twinrun"
        if text:
            ask(f"put {key} value={text}")
        ask("barrier_in")
        text = ask(f"get {key}")["value"]
        ask("finalize")
    return text


def leave() -> None:
    while _leaving:
        _leaving.pop()()


_leaving: list[Callable[[], Any]] = []
_BROADCASTS = {"horovodrun": _by_horovodrun, "openmpi": _by_open_mpi, "mpich": _by_pmi}
