"""A real Slurm and two real SSH hosts, made on this machine and taken down again."""

import getpass
import os
import shutil
import socket
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
import pytest

from tests.support import free_ports, needs, wait_until

SEARCH = f"{os.environ['PATH']}:/usr/sbin:/sbin"


def programs(*names):
    found = [shutil.which(name, path=SEARCH) for name in names]
    needs(all(found), f"{', '.join(names)}")
    return found


@contextmanager
def daemon(*command, env=None):
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with psutil.Popen(list(map(str, command)), env=env, **quiet) as process:
        try:
            yield process
        finally:
            for each in [*process.children(recursive=True), process]:
                with suppress(psutil.NoSuchProcess):
                    each.kill()


@pytest.fixture(scope="session")
def slurm():
    """The variables with which Slurm's commands reach it."""
    munged, controller, node, *_ = programs("munged", "slurmctld", "slurmd", "sbatch", "srun")
    with tempfile.TemporaryDirectory() as name, ExitStack() as stack:
        folder = Path(name)
        host = socket.gethostname().partition(".")[0]
        ports = free_ports(2)
        folder.chmod(0o755)
        (folder / "key").write_bytes(os.urandom(64))
        (folder / "key").chmod(0o600)
        settings = {
            "ClusterName": "test",
            "SlurmctldHost": f"{host}(127.0.0.1)",
            "SlurmctldPort": ports[0],
            "SlurmdPort": ports[1],
            "SlurmUser": getpass.getuser(),
            "SlurmdUser": getpass.getuser(),
            "AuthInfo": f"socket={folder}/munge",
            "ProctrackType": "proctrack/linuxproc",
            "TaskPlugin": "task/none",
            "MpiDefault": "none",
            "SlurmdParameters": "config_overrides",
            "CommunicationParameters": "NoCtldInAddrAny,NoInAddrAny",
            "StateSaveLocation": folder / "state",
            "SlurmdSpoolDir": folder / "spool",
            "SlurmctldPidFile": folder / "controller.pid",
            "SlurmdPidFile": folder / "node.pid",
            "NodeName": f"{host} NodeAddr=127.0.0.1 CPUs=2",
            "PartitionName": "all Nodes=ALL Default=YES",
        }
        (folder / "slurm.conf").write_text("".join(f"{k}={v}\n" for k, v in settings.items()))
        variables = {"SLURM_CONF": str(folder / "slurm.conf")}
        files = [f"--{each}-file={folder / each}" for each in ("key", "pid", "seed", "log")]
        stack.enter_context(daemon(munged, "-F", "-f", f"--socket={folder}/munge", *files))
        wait_until((folder / "munge").exists)
        for program in (controller, node):
            stack.enter_context(daemon(program, "-D", env=os.environ | variables))
        state = ["sinfo", "--noheader", "--format=%T"]
        wait_until(
            lambda: (
                subprocess.run(state, env=os.environ | variables, capture_output=True).stdout
                == b"idle\n"
            )
        )
        yield variables


@dataclass(frozen=True)
class Hosts:
    """Two network namespaces on one cable, whose ends have different names."""

    namespaces: tuple[str, str]
    private: Path
    """Each host has a folder of its own at this path."""
    ssh_config: Path
    addresses = "10.213.0.1", "10.213.0.2"
    interfaces = "east0", "west1"
    port = 2222

    @property
    def keys(self):
        a, b = self.addresses
        return (
            f"layout.hosts={b}:1,{a}:1",
            f"layout.ssh_config={self.ssh_config}",
            f"layout.ssh_port={self.port}",
        )

    def inside(self, index):
        return shutil.which("ip", path=SEARCH), "netns", "exec", self.namespaces[index]

    def processes(self, index):
        listing = [self.inside(index)[0], "netns", "pids", self.namespaces[index]]
        return set(subprocess.check_output(listing).split())

    def cable(self, state):
        ip = self.inside(1)[0]
        subprocess.run(
            [ip, "-n", self.namespaces[1], "link", "set", self.interfaces[1], state], check=True
        )


@pytest.fixture(scope="session")
def hosts(tmp_path_factory):
    ip, sshd, *_ = programs("ip", "sshd", "ssh", "ssh-keygen")
    needs(os.geteuid() == 0, "root, to make network namespaces")
    folder = tmp_path_factory.mktemp("hosts")
    names = f"twinrun-a-{os.getpid()}", f"twinrun-b-{os.getpid()}"
    made = Hosts(names, folder / "private", folder / "ssh_config")
    made.private.mkdir()
    Path("/run/sshd").mkdir(exist_ok=True)

    def run(*command):
        subprocess.run(list(map(str, command)), check=True)

    run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / "key")
    made.ssh_config.write_text(
        f"IdentityFile {folder}/key\nStrictHostKeyChecking no\nUserKnownHostsFile /dev/null\n"
    )
    (folder / "sshd_config").write_text(
        f"Port {made.port}\nHostKey {folder}/key\nAuthorizedKeysFile {folder}/key.pub\n"
        "StrictModes no\nPidFile none\nUsePAM yes\nPermitRootLogin prohibit-password\n"
    )
    with ExitStack() as stack:
        for name in names:
            run(ip, "netns", "add", name)
            stack.callback(run, ip, "netns", "delete", name)
        ends = [
            ("name", end, "netns", name) for end, name in zip(made.interfaces, names, strict=True)
        ]
        run(ip, "link", "add", *ends[0], "type", "veth", "peer", *ends[1])
        for index, name in enumerate(names):
            interface = made.interfaces[index]
            run(ip, "-n", name, "address", "add", f"{made.addresses[index]}/24", "dev", interface)
            for each in ("lo", interface):
                run(ip, "-n", name, "link", "set", each, "up")
            serve = f'mount -t tmpfs none "$0" && exec {sshd} -D -f {folder}/sshd_config'
            server = stack.enter_context(
                daemon(*made.inside(index), "sh", "-c", serve, made.private)
            )
            wait_until(lambda server=server: "[listener]" in " ".join(server.cmdline()))
        yield made
