import psutil
import pytest

from twinrun.shared.memory import available_bytes


@pytest.mark.parametrize(
    ("line", "limits"),
    [
        ("0::/job/step", {"job/memory.max": "1000\n", "job/step/memory.max": "max\n"}),
        ("4:memory:/not/mounted/in/a/container", {"memory/memory.limit_in_bytes": "1000\n"}),
    ],
)
def test_a_cgroups_limit_counts_wherever_it_is_set(tmp_path, line, limits):
    files = {f"sys/fs/cgroup/{name}": text for name, text in limits.items()}
    for name, text in (files | {"proc/self/cgroup": f"1:cpu:/\n{line}\n"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert available_bytes(tmp_path) == 1000


def test_this_process_has_some_of_the_hosts_memory():
    assert 0 < available_bytes() < psutil.virtual_memory().total
