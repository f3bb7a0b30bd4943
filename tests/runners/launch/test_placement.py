"""Hosts, slots and GPUs. A script stands in for nvidia-smi, since the hardware may be lacking."""

from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from runners.launch.host_info import HostInfo, local_host_info, visible_gpus
from runners.launch.placement import busy_gpu_warnings, place, place_manual_task
from runners.launch.rendezvous import first_node
from runners.timelines import closed
from tests.support import TINY, twinrun
from twinrun.shared.config.hosts import slots_by_host
from twinrun.shared.config.loading import load
from twinrun.shared.distributed.rank import RankInfo
from twinrun.shared.errors import InputError

CARDS = "0, GPU-aa, Card, 3, 0\n1, GPU-bb, Card, 9000, 97\n2, GPU-cc, Card, [N/A], [N/A]"


@pytest.fixture
def cards(monkeypatch, tmp_path):
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho '{CARDS}'")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")


def on_gpus(*keys, hosts=None):
    return place(load(["layout.device=gpu", *keys]), hosts or [local_host_info()])


@pytest.mark.parametrize(
    ("visible", "uuids"),
    [("2,0", ["GPU-cc", "GPU-aa"]), ("GPU-b", ["GPU-bb"]), ("1,7,0", ["GPU-bb"]), ("", [])],
)
def test_only_the_visible_gpus_count(cards, monkeypatch, visible, uuids):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert [gpu.uuid for gpu in visible_gpus()] == uuids


def test_each_worker_sees_its_own_gpu_and_a_busy_one_draws_a_warning(cards):
    places = on_gpus("layout.workers=2").places
    assert [each.gpus for each in places] == [["GPU-aa"], ["GPU-bb"]]
    (warning,) = busy_gpu_warnings([local_host_info()], places)
    assert "97% in use" in warning


def test_ranks_that_slurm_gave_a_gpu_each_keep_theirs(cards):
    here = local_host_info()
    hosts = [replace(here, gpus=[gpu]) for gpu in reversed(here.gpus)]
    found = on_gpus("layout.workers=3", hosts=hosts)
    assert [each.gpus[0] for each in found.places] == ["GPU-cc", "GPU-bb", "GPU-aa"]


def test_ranks_that_see_all_their_nodes_gpus_take_one_each(cards):
    here = local_host_info()
    other = replace(here, gpus=[replace(gpu, uuid=f"{gpu.uuid}2") for gpu in here.gpus])
    found = on_gpus("layout.workers=4", hosts=[here, other, here, other])
    assert [each.gpus[0] for each in found.places] == ["GPU-aa", "GPU-aa2", "GPU-bb", "GPU-bb2"]
    assert not found.gpus_shared


def gpus_by_hand(addresses, index, *keys, job_name="worker"):
    """Of one task on a host with two interfaces. No address is contacted."""
    workers = ",".join(f"{address}:{2223 + n}" for n, address in enumerate(addresses))
    cluster = "framework=torch_ps", "ps_hosts=192.0.2.1:2222", f"worker_hosts={workers}"
    task = f"job_name={job_name}", f"task_index={index}", "layout.device=gpu"
    host = replace(local_host_info(), addresses=[("a", "192.0.2.1"), ("b", "192.0.2.2")])
    rank, places = place_manual_task(load([*cluster, *task, *keys]), host)
    return places[rank].gpus


def test_workers_started_by_hand_take_their_hosts_gpus_in_turn(cards):
    addresses = "192.0.2.9", "192.0.2.1", "192.0.2.9", "192.0.2.2", "192.0.2.1"
    found = [gpus_by_hand(addresses, index) for index in (1, 3, 4)]
    assert found == [["GPU-aa"], ["GPU-bb"], ["GPU-cc"]]
    assert gpus_by_hand(addresses, 0, job_name="ps") == []


def test_workers_started_by_hand_share_a_card_only_if_asked(cards, monkeypatch):
    addresses = ["192.0.2.1"] * 4
    with pytest.raises(InputError, match=r"more workers than its 3 GPU.*share_gpus=true"):
        gpus_by_hand(addresses, 0)
    assert gpus_by_hand(addresses, 3, "layout.share_gpus=true") == ["GPU-aa"]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2")
    assert gpus_by_hand(addresses, 3) == ["GPU-cc"]


def test_a_card_is_shared_only_if_asked(cards):
    with pytest.raises(InputError, match=r"more workers than its 3 GPU.*share_gpus=true"):
        on_gpus("layout.workers=4")
    assert on_gpus("layout.workers=4", "layout.share_gpus=true").gpus_shared
    cut = on_gpus("framework=tf_mirrored", "layout.workers=4", "layout.gpu_memory_mb=1024")
    assert [each.gpus for each in cut.places] == [["GPU-aa"]]


@pytest.mark.parametrize("framework", ["tf", "torch"])
def test_a_gpu_that_the_framework_cannot_use_is_no_reason_for_the_cpu(cards, tmp_path, framework):
    keys = *TINY, f"framework={framework}", "layout.device=gpu", f"out={tmp_path}/out"
    assert "cannot use the GPU" in twinrun("run", *keys, status=2).stderr


def test_asking_for_a_gpu_without_one(tmp_path):
    assert "shows no GPU" in twinrun("run", "layout.device=gpu", status=2, cwd=tmp_path).stderr


@given(st.lists(st.tuples(st.integers(1, 4), st.integers(1, 16)), min_size=2, max_size=4))
def test_every_worker_gets_a_slot_and_no_core_is_bound_twice(shapes):
    hosts = [
        HostInfo(f"h{n}", str(n), str(n), [("lo", "127.0.0.1")], [*range(cores)], [], slots)
        for n, (slots, cores) in enumerate(shapes)
    ]
    places = place(load([f"layout.workers={sum(h.slots for h in hosts)}"]), hosts).places
    for host in hosts:
        local = [each for each in places if each.host == host.name]
        bound = [core for each in local for core in each.cores]
        assert (len(local), sum(each.writes_files for each in local)) == (host.slots, 1)
        assert sorted(bound) in ([], host.cores)


@given(
    slots=st.dictionaries(
        st.from_regex(r"[a-z][a-z0-9.-]{0,8}", fullmatch=True), st.integers(1, 99), min_size=1
    ),
    form=st.sampled_from(
        ["{}:{}", "{} slots={}", " {}\tSLOTS = {} # mine", "{} slots={} max_slots=99"]
    ),
    ending=st.sampled_from(["\n", "\r\n", "\n\n"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig"]),
)
def test_a_hostfile_says_what_the_list_says(tmp_path_factory, slots, form, ending, encoding):
    file = tmp_path_factory.getbasetemp() / "hostfile"
    file.write_bytes(ending.join(form.format(*each) for each in slots.items()).encode(encoding))
    listed = ",".join(f"{host}:{count}" for host, count in slots.items())
    assert slots_by_host(str(file)) == slots_by_host(listed) == slots


@pytest.mark.parametrize("hosts", ["-oProxyCommand=x:1", "a:0", "a:two", "a b", ","])
def test_what_is_no_host_is_refused(hosts):
    with pytest.raises(InputError, match=r"layout\.hosts"):
        slots_by_host(hosts)


def test_the_innermost_launcher_counts():
    slurm = {"SLURM_PROCID": "0", "SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_TASKS_PER_NODE": "1(x2)"}
    assert RankInfo.from_environment(slurm) == RankInfo(0, 2, "srun", one_host=False)
    inner = {"RANK": "3", "WORLD_SIZE": "8", "LOCAL_WORLD_SIZE": "4"}
    assert RankInfo.from_environment(slurm | inner) == RankInfo(3, 8, "torchrun", one_host=False)


@pytest.mark.parametrize(("nodes", "first"), [("gpu[03-05,9],c1", "gpu03"), ("a,b[1-2]", "a")])
def test_slurms_first_node(nodes, first):
    assert first_node(nodes) == first


def test_a_timeline_cut_short_is_closed():
    assert closed('[\n{"ph": "B"},\n{"ph": "E"},\n{"ph"') == [{"ph": "B"}, {"ph": "E"}]
