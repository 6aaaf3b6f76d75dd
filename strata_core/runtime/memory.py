"""One owner for all that a model takes from a device, so that closing it gives everything back."""

import ctypes
import math
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray

from strata_core.runtime.interface import Device, Runtime
from strata_core.util.errors import BackendError
from strata_core.util.sizes import MIB, format_size, round_up
from strata_core.weights.gguf_file import Shard, Tensor

ALIGNMENT = 16
_CGROUP, _OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
_PINNABLE_SHARE = 0.9  # of the host's available memory; pinning the rest would leave the system nothing
_PINNED_RESERVE = 48 * MIB  # for the small buffers that are pinned after the weights
_UPLOAD_PIECE = 16 * MIB


class NoRoomError(BackendError):
    """Something smaller might fit."""


class device_errors:
    """A class, since a generator's context would take as long as the launch within it."""

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, RuntimeError):
            raise BackendError(str(error)) from None
        if isinstance(error, UnicodeDecodeError):  # what Python makes of a message with a path in another encoding
            raise BackendError(error.object.decode(errors="backslashreplace")) from None


def available_host_bytes() -> int:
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


class _Allocation(NamedTuple):
    nbytes: int
    purpose: str
    pinned: bool


class Memory:
    def __init__(self, runtime: Runtime, device: Device, may_register: bool, host_bytes: int | None = None) -> None:
        self._runtime = runtime
        self._device = device
        self.may_register = may_register
        self._allocations: dict[int, _Allocation] = {}  # by address
        # Both are counted here, since Linux grants more than it has, pinned pages of a file still show as available,
        # and some drivers tell only a device's total.
        self._host_room = available_host_bytes() if host_bytes is None else host_bytes
        self._left_to_the_system = self._host_room - int(_PINNABLE_SHARE * self._host_room)
        with device_errors():
            self._device_room = runtime.free_bytes()
        self._mappings: dict[int, tuple[Shard, int]] = {}  # by host address: its shard, kept alive, and device address
        self._waits: list[Callable[[], None]] = [runtime.synchronise]

    @property
    def pinnable(self) -> int:
        """The host's RAM that can still be spared."""
        return max(0, self._host_room - self._left_to_the_system)

    @property
    def _room(self) -> int:
        """On unified memory an allocation must fit both the driver's limit and the RAM."""
        return max(0, min(self._device_room, self._host_room) if self._device.unified_memory else self._device_room)

    def _count(self, nbytes: int, pinned: bool) -> None:
        self._host_room -= nbytes if pinned or self._device.unified_memory else 0
        self._device_room -= 0 if pinned else nbytes

    def allocate(self, nbytes: int, purpose: str, pinned: bool = False) -> int:
        nbytes = round_up(max(nbytes, 1), ALIGNMENT)
        may_fit = nbytes <= self._device.max_allocation and (pinned or nbytes <= self._room)
        with device_errors():
            address = self._runtime.allocate(nbytes, pinned) if may_fit else 0
        if not address:
            where = "pinned host memory" if pinned else f"{self._device.name} ({format_size(self.free_bytes())} free)"
            raise NoRoomError(f"no room for {format_size(nbytes)} of {purpose} in {where}")
        self._allocations[address] = _Allocation(nbytes, purpose, pinned)
        self._count(nbytes, pinned)
        return address

    def _free_all_but(self, kept: set[int]) -> None:
        for address in self._allocations.keys() - kept:
            self.free(address)

    @contextmanager
    def all_or_nothing(self) -> Iterator[None]:
        """If the block fails, what it allocated is freed."""
        before = set(self._allocations)
        try:
            yield
        except BaseException:
            self._free_all_but(before)
            raise

    @contextmanager
    def temporary(self) -> Iterator[None]:
        """What the block allocates is freed at its end."""
        before = set(self._allocations)
        try:
            yield
        finally:
            self._free_all_but(before)

    def taken(self, pinned: bool = False) -> Counter[str]:
        """Bytes by purpose."""
        totals = Counter[str]()
        for allocation in self._allocations.values():
            if allocation.pinned == pinned:
                totals[allocation.purpose] += allocation.nbytes
        if pinned and self._device.is_gpu:
            totals["the mapped file"] = sum(shard.nbytes for shard, address in self._mappings.values() if address)
        return +totals

    def allocate_pinned(self, shape: tuple[int, ...], dtype: DTypeLike, purpose: str) -> NDArray[Any]:
        """Host and device use the same address, `array.ctypes.data`. The array must not be touched after close."""
        nbytes = math.prod(shape) * np.dtype(dtype).itemsize
        storage = (ctypes.c_uint8 * nbytes).from_address(self.allocate(nbytes, purpose, pinned=True))
        return np.frombuffer(memoryview(storage), dtype).reshape(shape)

    def allocate_pageable(self, shape: tuple[int, ...]) -> NDArray[np.uint8]:
        """Ordinary RAM, which only the host can read. It is freed with the array."""
        self._host_room -= math.prod(shape)
        return np.empty(shape, np.uint8)

    @contextmanager
    def pinning_weights(self) -> Iterator[None]:
        """A system may cap pinned memory, as WSL2 does, and weights that took all of it would leave none for a step."""
        with device_errors():
            reserve = self._runtime.allocate(_PINNED_RESERVE, True)
        try:
            yield
        finally:
            if reserve:
                with device_errors():
                    self._runtime.free(reserve, True)

    def place(self, array: NDArray[Any], purpose: str) -> int:
        address = self.allocate(array.nbytes, purpose)
        self.upload(address, array)
        return address

    def free(self, address: int) -> None:
        nbytes, _, pinned = self._allocations.pop(address)
        self._count(-nbytes, pinned)
        with device_errors():
            self._runtime.synchronise()
            self._runtime.free(address, pinned)

    def free_bytes(self) -> int:
        with device_errors():
            return min(self._runtime.free_bytes(), self._room)

    def upload(self, address: int, array: NDArray[Any]) -> None:
        """A file's pages go by way of a small copy: ROCm has hung once some gigabytes of them were handed to it."""
        data = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
        is_from_a_file = self._device.is_gpu and not array.flags.writeable
        for first in range(0, data.nbytes, _UPLOAD_PIECE):
            piece = np.array(data[first : first + _UPLOAD_PIECE], copy=is_from_a_file)
            self.copy(address + first, piece.ctypes.data, piece.nbytes)

    def download(self, address: int, shape: tuple[int, ...], dtype: DTypeLike = np.float32) -> NDArray[Any]:
        array = np.empty(shape, dtype)
        self.copy(array.ctypes.data, address, array.nbytes)
        return array

    def copy(self, target: int, source: int, nbytes: int) -> None:
        if nbytes:
            with device_errors():
                self._runtime.copy(target, source, nbytes)

    def map(self, tensor: Tensor) -> int:
        """Where the device can read it in its file, or 0 if it cannot."""
        region = tensor.shard.region_at(tensor.offset)
        if region.address not in self._mappings:
            self._mappings[region.address] = region, self._register(region) if self.may_register else 0
        base = self._mappings[region.address][1]
        return base and base + tensor.address - region.address

    def _register(self, shard: Shard) -> int:
        nbytes = shard.nbytes if self._device.is_gpu else 0  # a processor pins nothing
        if nbytes > self.pinnable:
            return 0
        with self.pinning_weights(), device_errors():
            address = self._runtime.register_host(shard.address, shard.nbytes)
        self._count(nbytes if address else 0, pinned=True)
        return address

    @contextmanager
    def mapped_briefly(self, data: NDArray[np.uint8]) -> Iterator[int]:
        """Yields the device's address for a part of a file that has not been mapped yet, or 0."""
        with device_errors():
            address = self._runtime.register_host(data.ctypes.data, data.nbytes) if self.may_register else 0
        try:
            yield address
        finally:
            if address:
                with device_errors():
                    self._runtime.unregister_host(data.ctypes.data)

    def before_release(self, wait: Callable[[], None]) -> None:
        """For whatever else may be reading or writing this memory: `wait` returns once it has stopped."""
        self._waits.append(wait)

    def release(self) -> None:
        """Goes on past failures: a device that has failed still holds memory that is worth trying to return."""
        while self._waits:
            with suppress(RuntimeError):
                self._waits.pop()()
        while self._allocations:
            address, (_, _, pinned) = self._allocations.popitem()
            with suppress(RuntimeError):
                self._runtime.free(address, pinned)
        while self._mappings:
            _, (shard, registered) = self._mappings.popitem()
            if registered:
                with suppress(RuntimeError):
                    self._runtime.unregister_host(shard.address)
        with suppress(AttributeError):  # glibc alone has this, and without it keeps what is freed for this process
            ctypes.CDLL(None).malloc_trim(ctypes.c_size_t(0))
