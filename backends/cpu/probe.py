"""Reads the CPU's name, features and usable cores from Linux."""

import os
import platform
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

ROOT = Path("/")


def _text(path: Path) -> str:
    """The file's text, which is empty where the file is missing, as many are in a sandbox."""
    try:
        with path.open(errors="replace") as file:
            return file.read(1 << 14)  # cpuinfo is slow to read to its end, and its first processor will do
    except OSError:
        return ""


def _described(key: str) -> str:
    found = re.search(rf"^(?:{key})\s*:(.*)$", _text(ROOT / "proc/cpuinfo"), re.MULTILINE)
    return found[1].strip() if found else ""


def name() -> str:
    return _described("model name") or f"{platform.machine()} processor"


def features() -> str:
    return _described("flags|Features|isa|cpu")


def _quotas() -> Iterator[float]:
    """The CPU quotas, in cores, of this process's cgroup and of each above it, under cgroup v1 or v2."""
    for line in _text(ROOT / "proc/self/cgroup").splitlines():
        controllers, _, path = line.partition(":")[2].partition(":")
        if controllers and "cpu" not in controllers.split(","):
            continue
        files = ["cpu.cfs_quota_us", "cpu.cfs_period_us"] if controllers else ["cpu.max"]
        own = Path(path.lstrip("/"))
        for group in (own, *own.parents):
            folder = ROOT / "sys/fs/cgroup" / controllers / group
            with suppress(ValueError):  # "max", or no such files
                quota, period = map(int, " ".join(_text(folder / file) for file in files).split())
                if quota > 0:
                    yield quota / period


def usable_cores() -> int:
    """The physical cores within the quota. SMT adds no bandwidth, and threads beyond a quota get throttled."""
    cores = {
        _text(ROOT / f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list") or cpu
        for cpu in os.sched_getaffinity(0)
    }
    return max(1, int(min([len(cores), *_quotas()])))
