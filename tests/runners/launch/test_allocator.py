import platform
import re
import subprocess

import pytest

from runners.launch.allocator import with_huge_pages


@pytest.mark.skipif(platform.machine() != "x86_64", reason="Asks x86-64's dynamic loader.")
@pytest.mark.parametrize(
    ("users", "huge_pages", "perturb"),
    [(None, 1, 0), ("glibc.malloc.perturb=7", 1, 7), ("glibc.malloc.hugetlb=0", 0, 0)],
)
def test_glibc_takes_huge_pages_and_the_users_own_tunables(users, huge_pages, perturb):
    env = with_huge_pages({"GLIBC_TUNABLES": users} if users else {})
    said = subprocess.check_output(
        ["/lib64/ld-linux-x86-64.so.2", "--list-tunables"], env=env, text=True
    )
    found = dict(re.findall(r"glibc\.malloc\.(\w+): (\w+)", said))
    assert (int(found["hugetlb"], 0), int(found["perturb"], 0)) == (huge_pages, perturb)
