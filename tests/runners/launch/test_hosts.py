"""Two hosts that share no run folder: network namespaces, each with its own sshd."""

import os
import shlex
import subprocess
import sys

from tests.support import (
    ALIKE,
    FRAMEWORKS,
    PORTS,
    SMALL,
    TINY,
    ended,
    losses_in,
    result_in,
    started,
    twinrun,
    wait_until,
)
from tests.verdicts import TWO_STEPS, assert_passes, pair


def test_compare_gives_the_losses_of_one_host(hosts, trained):
    out = hosts.private / "a b's"
    keys = *ALIKE, *hosts.keys, "layout.interface=10.213.0.0/24", f"out={out}"
    twinrun("compare", *keys, launcher=hosts.inside(0))
    for framework in FRAMEWORKS:
        assert losses_in(out / framework) == losses_in(trained(framework, *ALIKE))
        assert result_in(out / framework)["hosts"] == list(hosts.addresses)
        assert (out / framework / "logs" / "rank-1.log").exists()


def test_check_from_a_hostfile_started_over_ssh(hosts, tmp_path):
    (tmp_path / "hosts").write_text("".join(f"{each} slots=1\n" for each in hosts.addresses))
    keys = [*SMALL, *hosts.keys, f"layout.hosts={tmp_path}/hosts", "frameworks=[torch,torch_ddp]"]
    keys += [f"layout.interface={','.join(hosts.interfaces)}", f"out={hosts.private}/check"]
    cache = f"TWINRUN_CACHE={os.environ['TWINRUN_CACHE']}"
    remote = ["env", cache, "CUDA_VISIBLE_DEVICES=", sys.executable, "-m", "runners.check", *keys]
    ssh = "ssh", "-F", hosts.ssh_config, "-p", str(hosts.port), hosts.addresses[1]
    said = subprocess.run(
        [*hosts.inside(0), *ssh, shlex.join(remote)], capture_output=True, text=True
    )
    assert (said.returncode, "PASS" in said.stdout) == (0, True), said.stderr


def test_each_host_reads_its_own_copy_of_the_references_trace(hosts, datasets):
    keys = *pair("table", "table"), datasets["tokens"], TWO_STEPS, "parity.accept=[sparse_updates]"
    out = hosts.private / "table"
    twinrun("check", *keys, *hosts.keys, f"out={out}", launcher=hosts.inside(0))
    assert_passes(result_in(out), "sparse_updates")


def test_the_host_that_fails_is_named_before_training(hosts, tmp_path):
    def refused(*keys):
        arguments = "framework=torch", *TINY, *hosts.keys, *keys, f"out={tmp_path / 'out'}"
        message = twinrun("run", *arguments, launcher=hosts.inside(0), status=2).stderr
        assert f"Host {hosts.addresses[1]}" in message
        assert not (tmp_path / "out").exists()
        return message

    (hosts.private / "python").write_text(f'#!/bin/sh\nexec {sys.executable} "$@"')
    (hosts.private / "python").chmod(0o755)
    (hosts.private / "digits.npz").symlink_to(
        PORTS.parents[1] / "shared/data/sample/mnist_sample.npz"
    )
    (hosts.private / "port.py").write_text("")
    assert "cannot be reached by SSH" in refused("layout.ssh_port=2223")
    assert "is not a program" in refused(f"python.torch={hosts.private}/python")
    assert "digits.npz" in refused(f"data.path={hosts.private}/digits.npz")
    assert "there is no file" in refused(f"model.torch={hosts.private}/port.py:build")
    assert "has no interface east0" in refused("layout.interface=east0")


def test_a_host_with_other_versions_is_named(hosts, tmp_path):
    later = tmp_path / "torch-9.0.dist-info"
    later.mkdir()
    (later / "METADATA").write_text("Name: torch\nVersion: 9.0\n")
    arguments = "framework=torch_ddp", *TINY, *hosts.keys, f"out={tmp_path / 'out'}"
    only_here = {"PYTHONPATH": str(tmp_path)}
    said = twinrun("run", *arguments, launcher=hosts.inside(0), env=only_here, status=2).stderr
    assert f"Host {hosts.addresses[1]} differs from this one in torch's version" in said


def test_an_asynchronous_job_survives_a_host(hosts):
    out = hosts.private / "survivor"
    keys = *TINY, *hosts.keys, "train.epochs=12", "layout.timeout_seconds=4", f"out={out}"
    idle = hosts.processes(1)
    with started("framework=torch_ps", *keys, launcher=hosts.inside(0)) as command:
        wait_until(lambda: any(out.glob("checkpoints/step-*")))
        subprocess.run(["kill", "-9", *(hosts.processes(1) - idle)], check=False)
        assert f"Host {hosts.addresses[1]} has closed" in ended(command, 0)
    assert len(losses_in(out)) == 12 * 47


def test_a_cut_link_ends_the_job_on_both_hosts(hosts):
    out = hosts.private / "cut"
    idle = hosts.processes(1)
    keys = "framework=torch", *TINY, "train.epochs=9999", "layout.timeout_seconds=4", *hosts.keys
    with started(*keys, f"out={out}", launcher=hosts.inside(0)) as command:
        wait_until(lambda: any(out.glob("checkpoints/step-*")))
        hosts.cable("down")
        try:
            said = ended(command, 3)
        finally:
            hosts.cable("up")
    assert f"Host {hosts.addresses[1]} has been silent for 4 s" in said
    assert "It runs rank 1" in said
    wait_until(lambda: hosts.processes(1) <= idle)
