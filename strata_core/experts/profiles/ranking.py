"""Reads which experts are hottest from our profile, a ds4 hotlist or a Strata profile, told apart by content."""

import os
import struct
from collections.abc import Iterable, Iterator
from contextlib import suppress

from strata_core.experts.profiles import hotlist, profile
from strata_core.util.errors import InputError
from strata_core.util.files import checked_name, expanded
from strata_core.util.sizes import format_size
from strata_core.weights.experts import ExpertSet

# Strata's profile: this header, `ranked` pairs of u16 layer and expert, then int32 [layers, experts] of their ranks.
_STRATA_MAGIC = b"STRP"
_STRATA_HEADER = struct.Struct("<4s5I")  # magic, version, layers, experts, slots, ranked
_BLOCK = 1 << 16


def _first_bytes(path: str) -> bytes:
    """Returns the start of a file, or no bytes unless it is a regular file that can be read."""
    with suppress(OSError, ValueError):
        if expanded(path).is_file():
            with expanded(path).open("rb") as file:
                return file.read(_BLOCK)
    return b""


def _contents(name: str) -> bytes:
    try:
        # A named pipe with no writer is then empty, and not a wait without end.
        with open(expanded(name), "rb", opener=lambda path, flags: os.open(path, flags | os.O_NONBLOCK)) as file:
            os.set_blocking(file.fileno(), True)
            data, size = bytearray(file.read(_BLOCK)), os.fstat(file.fileno()).st_size
            limit = profile.MAX_BYTES if data.startswith(profile.MAGIC) else hotlist.MAX_BYTES
            while max(size, len(data)) <= limit and (block := file.read(_BLOCK)):
                data += block
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read {name!r}: {getattr(error, 'strerror', None) or error}") from None
    if max(size, len(data)) > limit:
        raise InputError(f"{name!r} is not a profile or a hotlist: it is larger than {format_size(limit)}")
    return bytes(data)


def saved_profile(path: str) -> profile.Profile | None:
    """Reads our profile, and refuses a hotlist or a Strata profile. Any other file may be a model, and gives None."""
    start = _first_bytes(path)
    if start.startswith(_STRATA_MAGIC) or hotlist.has_hotlist_title(start):
        raise InputError(f"{path!r} only ranks experts, so has no tokens to replay; it is for --warm-from")
    return profile.decode_profile(_contents(path), repr(path)) if start.startswith(profile.MAGIC) else None


def read_ranking(path: str | os.PathLike[str], experts: ExpertSet) -> list[tuple[int, int]]:
    """Returns (layer, expert) pairs, hottest first, with no repeats. Experts that were never chosen are left out."""
    data, name = _contents(checked_name(path)), repr(os.fspath(path))
    pairs: Iterable[tuple[int, int]]
    if data.startswith(profile.MAGIC):
        pairs = _profile_pairs(profile.decode_profile(data, name), name, experts)
    elif data.startswith(_STRATA_MAGIC):
        pairs = _strata_pairs(data, name, experts)
    else:
        pairs = hotlist.hotlist_pairs(data, name, experts)
    return list(dict.fromkeys(pairs))


def _profile_pairs(found: profile.Profile, name: str, experts: ExpertSet) -> Iterator[tuple[int, int]]:
    if found.layers.tolist() != sorted(experts.layers) or found.experts != experts.count:
        has = f"{found.experts} experts in each of {len(found.layers)} layers"
        raise InputError(f"{name} is for another model, {found.model[:60]!r}, with {has}: {hotlist.describe(experts)}")
    return ((layer, expert) for layer, expert, hits, _ in found.rows() if hits)


def _strata_pairs(data: bytes, name: str, experts: ExpertSet) -> Iterator[tuple[int, int]]:
    start = _STRATA_HEADER.size
    if len(data) < start:
        raise InputError(f"the Strata profile {name} is damaged: it ends inside its header")
    _, version, layers, count, _, ranked = _STRATA_HEADER.unpack_from(data)
    if version != 1:
        raise InputError(f"the Strata profile {name} has version {version}, and only 1 is known")
    if layers not in hotlist.layer_counts(experts) or count != experts.count:
        has = f"{count} experts in each of {layers} layers"
        raise InputError(f"{name} is for another model, with {has}: {hotlist.describe(experts)}")
    if ranked > layers * count:
        raise InputError(f"the Strata profile {name} is damaged: it ranks {ranked:,} of {layers * count:,} experts")
    end = start + 4 * ranked  # the table only repeats the pairs, and some tools leave it out
    if len(data) not in (end, expected := end + 4 * layers * count):
        raise InputError(f"the Strata profile {name} is damaged: it has {len(data):,} bytes, and needs {expected:,}")
    for rank, (layer, expert) in enumerate(struct.iter_unpack("<HH", data[start:end]), 1):
        if layer not in experts.layers or expert >= count:
            raise InputError(f"pair {rank} of {name} is layer {layer}, expert {expert}: {hotlist.describe(experts)}")
        yield layer, expert
