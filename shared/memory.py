"""How much memory this process may still take."""

from pathlib import Path

import psutil


def available_bytes(root: Path = Path("/")) -> int:
    """What the host has free, or the lowest limit that Slurm or a container sets, if less."""
    limits = [psutil.virtual_memory().available]
    for line in (root / "proc/self/cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers in ("", "memory"):  # The second version of cgroups, and the first.
            name = "memory.limit_in_bytes" if controllers else "memory.max"
            group = Path(path.lstrip("/"))
            mount = root / "sys/fs/cgroup" / controllers
            files = (mount / each / name for each in (group, *group.parents))
            texts = (file.read_text().strip() for file in files if file.exists())
            limits += [int(text) for text in texts if text.isdigit()]
    return min(limits)
