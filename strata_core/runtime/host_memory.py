"""Measures the RAM that this process may still use."""

from contextlib import suppress
from itertools import product
from pathlib import Path

_CGROUP, _OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def available_bytes() -> int:
    """Counts the page cache as available, and respects the limit of a container or a job."""
    fields = dict(line.split(":") for line in Path("/proc/meminfo").read_text().splitlines())
    available = int(fields["MemAvailable"].split()[0]) * 1024
    groups = {_CGROUP, _CGROUP / "memory"}  # versions 2 and 1, as a container sees its own
    with suppress(OSError):
        for _, controllers, name in (line.split(":", 2) for line in _OWN_CGROUPS.read_text().splitlines()):
            own = Path(name.lstrip("/"))
            groups |= {_CGROUP / controllers / group for group in (own, *own.parents) if controllers in ("", "memory")}
    for group, (limit, held) in product(groups, (("memory.max", "anon"), ("memory.limit_in_bytes", "total_rss"))):
        with suppress(OSError, ValueError, KeyError):
            usage = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
            available = min(available, max(0, int((group / limit).read_text()) - int(usage[held])))
    return available
