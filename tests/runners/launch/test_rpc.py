"""Calls from the launcher to an agent in another process, over a pair of pipes."""

import subprocess
import sys
from contextlib import closing

import pytest

from runners.launch.agent import Agent
from runners.launch.host_info import local_host_info
from runners.launch.rpc import AgentClient, Channel, Request
from twinrun.shared.config.loading import load
from twinrun.shared.distributed.job import Job, Outcome, Place
from twinrun.shared.errors import InputError, RecordError, WorkerLostError
from twinrun.shared.model.recipe import LossSpec, Recipe
from twinrun.shared.records import from_json


@pytest.fixture
def remote():
    """A client of the process that SSH would start."""
    command = [sys.executable, "-P", "-m", "runners.launch.ssh"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        channel = Channel(process.stdout.fileno(), process.stdin.fileno())
        channel.receive(list[str], 60)
        with closing(AgentClient("b", channel=channel)) as client:
            yield client


def test_a_remote_call_returns_the_record_of_a_local_one(remote):
    assert remote.call(Agent.host_info) == local_host_info()


def test_a_remote_error_keeps_its_class_and_names_the_host(remote):
    with pytest.raises(InputError, match=r"^Host b: python\.tf=/no/python is not a program"):
        remote.call(Agent.fingerprint, load(["python.tf=/no/python"]), ["tf"])


def test_an_argument_of_the_wrong_type_is_refused(remote):
    with pytest.raises(RecordError, match=r"^Host b: .*valid string"):
        remote.call(Agent.reserve_port, 5)


def test_the_response_to_a_call_that_did_not_wait_is_skipped(remote):
    remote.call(Agent.request_stop, wait=False)
    assert remote.call(Agent.reserve_port, "127.0.0.1") > 0


def test_an_agent_that_has_ended_is_lost_for_good(remote):
    remote.close()
    with pytest.raises(WorkerLostError, match="Host b has closed its connection"):
        remote.call(Agent.host_info)
    with pytest.raises(WorkerLostError, match="Host b was lost earlier"):
        remote.call(Agent.host_info)


@pytest.mark.parametrize("method", ["_prepare", "job", "unknown"])
def test_a_request_names_a_public_method(method):
    with pytest.raises(RecordError, match="method"):
        from_json(Request, {"method": method, "arguments": []})


def test_a_job_reaches_its_workers_unchanged(tmp_path):
    job = Job(
        task="train",
        config=load(["model.args.limit=.inf", "frameworks=[tf,torch]"]),
        folder=tmp_path / "not UTF-8 \udcff",
        keras_recipe=Recipe(loss_specs=[LossSpec(name="huber")]),
        places=[Place(port=1), Place(cores=[0])],
        scratch=tmp_path,
    )
    job.save()
    assert Job.open(tmp_path) == job


def test_an_outcome_with_an_unknown_error_is_refused(tmp_path):
    failure = '{"class_name": "Unknown", "message": ""}'
    (tmp_path / "outcome-0.json").write_text(f'{{"rank": 0, "failure": {failure}}}')
    with pytest.raises(RecordError, match=r"failure\.class_name"):
        Outcome.all_in(tmp_path)
