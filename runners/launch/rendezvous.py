"""How the ranks of horovodrun, mpirun, srun or torchrun find rank 0, which runs the command."""

import hashlib
import json
import os
import re
import secrets
import socket
import sys
import time
import urllib.error
import urllib.request
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from itertools import product

from runners.launch.host_info import LOOPBACK, local_addresses
from runners.launch.rpc import AgentClient, Channel, ChannelError
from twinrun.shared.distributed.rank import RankInfo
from twinrun.shared.errors import RunError
from twinrun.shared.records import from_json, to_json

_TIMEOUT_SECONDS = 300
_HANDSHAKE_SECONDS = 5


@dataclass(frozen=True)
class _Endpoint:
    """The addresses and ports at which rank 0 may be listening."""

    hosts: list[str]
    ports: list[int]
    token: str
    """Tells this job from another. It is not a security measure."""


def accept_ranks(rank_info: RankInfo) -> list[AgentClient]:
    """Waits on rank 0 until every other rank has connected. Returns their clients, by rank."""
    endpoint = _endpoint_from_environment(rank_info)
    address = LOOPBACK if rank_info.one_host else ""
    with _listen(address, endpoint.ports if endpoint else [0], rank_info.size) as listener:
        if not endpoint:
            hosts = [address] if address else [a for _, a in local_addresses() if a != LOOPBACK]
            endpoint = _Endpoint(hosts, [listener.getsockname()[1]], secrets.token_hex(8))
            _broadcast(rank_info, json.dumps(to_json(endpoint)))
        clients: dict[int, AgentClient] = {}
        listener.settimeout(_TIMEOUT_SECONDS)
        while missing := set(range(1, rank_info.size)) - clients.keys():
            try:
                clients |= _handshake(listener.accept()[0], endpoint.token)
            except TimeoutError:
                message = f"Rank {min(missing)} of {rank_info.launcher} never arrived."
                raise RunError(message) from None
    return [clients[rank] for rank in sorted(clients)]


def connect_to_rank_zero(rank_info: RankInfo) -> Channel:
    endpoint = _endpoint_from_environment(rank_info)
    endpoint = endpoint or from_json(_Endpoint, json.loads(_broadcast(rank_info)))
    deadline = time.monotonic() + _TIMEOUT_SECONDS
    while time.monotonic() < deadline:
        for address in product(endpoint.hosts, endpoint.ports):
            with (
                suppress(OSError, ChannelError, ValueError),
                socket.create_connection(address, _HANDSHAKE_SECONDS) as connection,
            ):
                channel = _channel(connection)
                if channel.receive(str, _HANDSHAKE_SECONDS) == endpoint.token:
                    channel.send(rank_info.rank)
                    connection.detach()
                    return channel
        time.sleep(0.1)
    raise RunError(f"Rank {rank_info.rank} cannot reach rank 0 at {', '.join(endpoint.hosts)}.")


def _listen(address: str, ports: list[int], backlog: int) -> socket.socket:
    for port in ports[:-1]:
        with suppress(OSError):
            return socket.create_server((address, port), backlog=backlog)
    return socket.create_server((address, ports[-1]), backlog=backlog)


def _channel(connection: socket.socket) -> Channel:
    connection.settimeout(None)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return Channel(connection.fileno(), connection.fileno())


def _handshake(connection: socket.socket, token: str) -> dict[int, AgentClient]:
    """The peer's client under its rank, or nothing if the peer is not a rank of this job."""
    with ExitStack() as resources, suppress(ChannelError, ValueError):
        channel = _channel(resources.enter_context(connection))
        channel.send(token)
        rank = channel.receive(int, _HANDSHAKE_SECONDS)
        addresses = [connection.getsockname()[0], connection.getpeername()[0]]
        return {rank: AgentClient(None, 1, channel, addresses, resources.pop_all())}
    return {}


def _endpoint_from_environment(rank_info: RankInfo) -> _Endpoint | None:
    """srun and torchrun cannot broadcast, but name rank 0's host. Ports come from the job's id."""
    if rank_info.launcher == "srun":
        host = first_node(os.environ["SLURM_STEP_NODELIST"])
        names = "SLURM_CLUSTER_NAME", "SLURM_JOB_ID", "SLURM_STEP_ID"
    elif rank_info.launcher == "torchrun":
        host = os.environ.get("MASTER_ADDR", LOOPBACK)
        names = "TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT", "MASTER_PORT"
    else:
        return None
    digest = hashlib.sha256(repr([os.environ.get(name) for name in names]).encode()).digest()
    ports = [20_000 + int.from_bytes(digest[at : at + 2]) % 12_000 for at in range(0, 8, 2)]
    return _Endpoint([LOOPBACK if rank_info.one_host else host], ports, digest.hex())


def first_node(nodes: str) -> str:
    """The first host name in a Slurm node list such as `gpu[03-05,9],cpu1`."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", nodes).partition(",")[0]


def _broadcast(rank_info: RankInfo, text: str = "") -> bytes:
    """Returns rank 0's `text` on every rank. It travels as hex, since PMI splits at spaces."""
    broadcasters = {"horovodrun": _over_gloo_store, "openmpi": _over_mpi, "mpich": _over_pmi}
    return bytes.fromhex(broadcasters[str(rank_info.launcher)](rank_info, text.encode().hex()))


def _over_gloo_store(rank_info: RankInfo, text: str) -> str:
    """Broadcasts through the key-value store that `horovodrun --gloo` serves for its rendezvous."""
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


def _over_mpi(rank_info: RankInfo, text: str) -> str:
    """Broadcasts with mpi4py. This uses up the one MPI_Init that each of mpirun's slots allows."""
    os.environ.setdefault("MPI4PY_MPIABI", "openmpi")
    import mpi4py

    mpi4py.rc.finalize = False  # After a failure it would wait for ranks that never come.
    from mpi4py import MPI

    return str(MPI.COMM_WORLD.bcast(text))


def _over_pmi(rank_info: RankInfo, text: str) -> str:
    """Broadcasts over the PMI-1 socket of MPICH's or Intel MPI's launcher, with no MPI library."""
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


def finalize_mpi() -> None:
    if mpi := sys.modules.get("mpi4py.MPI"):
        mpi.Finalize()
