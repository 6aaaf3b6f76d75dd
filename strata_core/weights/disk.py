"""Reads pieces of a model's files in parallel, and leaves nothing of them in the page cache.

Unlike a page fault on a mapping, a read that fails, or finds its file cut short, is an error that can be reported.
"""

import fcntl
import mmap
import os
import threading
from collections.abc import Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, closing, suppress

import numpy as np
from numpy.typing import NDArray

from strata_core.util.errors import file_error
from strata_core.util.sizes import MIB, round_up
from strata_core.weights.shards import Shard

Reads = list[Future[None]]
_Piece = tuple[int, NDArray[np.uint8]]  # an offset in a file, and where its bytes go

_SECTOR = 4096  # direct I/O wants offsets, lengths and buffers aligned to the device's blocks
_PIECE = MIB  # long enough for a disk's full rate, and short enough that one expert keeps several threads busy


def finish(reads: Reads) -> None:
    """Waits for all the reads, so that none can still write, and then raises the first failure."""
    wait(reads)
    for read in reads:
        read.result()


def abandon(reads: Reads) -> None:
    wait([read for read in reads if not read.cancel()])


def _pieces(offset: int, target: NDArray[np.uint8]) -> list[_Piece]:
    return [(offset + first, target[first : first + _PIECE]) for first in range(0, len(target), _PIECE)]


class _File:
    def __init__(self, shard: Shard) -> None:
        self._path = shard.path
        try:
            self._descriptor = os.open(shard.path, os.O_RDONLY | os.O_NONBLOCK)
        except OSError as error:
            raise file_error(shard.path, f"cannot be read: {error.strerror}") from None
        if not os.path.samestat(os.fstat(self._descriptor), shard.status):
            self.close()
            raise file_error(shard.path, "was replaced while it was being opened")
        self._is_direct = self._go_direct()

    def _go_direct(self) -> bool:
        """Turns O_DIRECT on if it works. Some file systems refuse the flag, and others the first read."""
        with suppress(OSError):
            fcntl.fcntl(self._descriptor, fcntl.F_SETFL, os.O_DIRECT)
            os.preadv(self._descriptor, [mmap.mmap(-1, _SECTOR)], 0)
            return True
        fcntl.fcntl(self._descriptor, fcntl.F_SETFL, 0)
        os.posix_fadvise(self._descriptor, 0, 0, os.POSIX_FADV_RANDOM)
        return False

    def read(self, offset: int, target: NDArray[np.uint8], bounce: NDArray[np.uint8]) -> None:
        """Fills `target` through the aligned `bounce` buffer, since tensors are aligned only to 32 bytes."""
        skew = offset % _SECTOR
        start, needed, done = offset - skew, skew + len(target), 0
        sectors = bounce[: round_up(needed, _SECTOR)]
        try:
            while done < needed:
                count = os.preadv(self._descriptor, [sectors[done:].data], start + done)
                done += count
                if done < needed and (not count or start + done >= os.fstat(self._descriptor).st_size):
                    raise file_error(self._path, f"was cut short while in use: byte {start + done:,} is missing")
            if not self._is_direct:
                os.posix_fadvise(self._descriptor, start, len(sectors), os.POSIX_FADV_DONTNEED)
        except OSError as error:
            raise file_error(self._path, f"cannot be read at byte {offset:,}: {error.strerror}") from None
        target[:] = sectors[skew:needed]

    def close(self) -> None:
        os.close(self._descriptor)


class Disk:
    def __init__(self, shards: Iterable[Shard], threads: int) -> None:
        self._files: dict[Shard, _File] = {}
        with ExitStack() as opened:
            for shard in shards:
                self._files[shard] = opened.enter_context(closing(_File(shard)))
            self._opened = opened.pop_all()
        self._threads, self._own = threads, threading.local()
        self._renew_readers()

    def _renew_readers(self) -> None:
        """Replaces the thread pool. A pool starts its threads only when given work."""
        self._readers, self._process = ThreadPoolExecutor(self._threads, "strata-disk"), os.getpid()

    def start(self, shard: Shard, offset: int, target: NDArray[np.uint8]) -> Reads:
        """Starts the reads that fill `target`, which has one dimension."""
        return self._start(shard, _pieces(offset, target))

    def gather(self, shard: Shard, offsets: Sequence[int], nbytes: int) -> NDArray[np.uint8]:
        """Reads `nbytes` at each offset, and returns them as [offsets, nbytes]."""
        rows = np.empty((len(offsets), nbytes), np.uint8)
        finish(self._start(shard, [piece for row in zip(offsets, rows, strict=True) for piece in _pieces(*row)]))
        return rows

    def _start(self, shard: Shard, pieces: list[_Piece]) -> Reads:
        if self._process != os.getpid():  # a forked child has none of the threads
            self._renew_readers()
        reads = []
        for first in range(min(len(pieces), self._threads)):
            share = self._files[shard], pieces[first :: self._threads]
            try:
                reads.append(self._readers.submit(self._read, *share))
            except RuntimeError:  # the main thread has ended, and Python's pools with it
                self._read(*share)
        return reads

    def _read(self, file: _File, pieces: list[_Piece]) -> None:
        if not hasattr(self._own, "bounce"):
            self._own.bounce = np.frombuffer(mmap.mmap(-1, _PIECE + _SECTOR, mmap.MAP_PRIVATE), np.uint8)
        for offset, target in pieces:
            file.read(offset, target, self._own.bounce)

    def drain(self) -> None:
        """Cancels the reads that have not begun, and waits for the others."""
        self._readers.shutdown(cancel_futures=True)
        self._renew_readers()

    def close(self) -> None:
        self.drain()
        self._opened.close()
