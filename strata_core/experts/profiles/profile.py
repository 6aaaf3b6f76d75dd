"""A record of a model's routing, and the file that holds one.

Version 1, little-endian:

    MAGIC, u32 version
    u32 layers, experts in a layer, top-k, kept tokens, ids for each of them in a layer, bytes of the name
    the model's name, in UTF-8
    one zlib stream, to the end of the file, of the arrays of `Profile` in the order and types of `_arrays`
"""

import math
import struct
import zlib
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from strata_core.util.errors import InputError

MAGIC = b"\x89strata profile\n"
VERSION = 1
# These bound what a file can make a reader allocate. They may grow, but never shrink.
MAX_LAYERS, MAX_EXPERTS, MAX_PAIRS, MAX_IDS, MAX_NAME = 1 << 12, 1 << 15, 1 << 20, 1 << 23, 200
MAX_BYTES = 40 << 20
_MAX_LAYER_NUMBER, _MAX_COUNT = 1 << 20, 1 << 48
_HEADER = struct.Struct(f"<{len(MAGIC)}s7I")


@dataclass(frozen=True, eq=False)
class Profile:
    model: str
    top_k: int
    layers: NDArray[np.int64]  # layer indices in the model, rising; the other arrays have a row for each
    expert_bytes: NDArray[np.int64]  # [layers]
    tokens: NDArray[np.int64]  # [layers]: all that were routed
    prompt_tokens: NDArray[np.int64]  # [layers]: those of them that were prefilled
    hits: NDArray[np.int64]  # [layers, experts]: how often each was chosen
    weights: NDArray[np.float64]  # [layers, experts]: the sum of its routing weights
    recent: NDArray[np.int16]  # [layers, kept tokens, choices]: the last tokens' experts, padded with -1

    @property
    def experts(self) -> int:
        """The number of experts in each layer."""
        return int(self.hits.shape[1])

    def rows(self) -> list[tuple[int, int, int, float]]:
        """Returns (layer, expert, hits, weight) for every expert: by hits, then weight, then layer and expert."""
        order = np.lexsort((-self.weights.ravel(), -self.hits.ravel()))
        columns = self.layers[order // self.experts], order % self.experts, self.hits.flat[order]
        return list(zip(*(column.tolist() for column in (*columns, self.weights.flat[order])), strict=True))


def fits_format(layers: int, experts: int) -> bool:
    return 0 < layers <= MAX_LAYERS and 0 < experts <= MAX_EXPERTS and layers * experts <= MAX_PAIRS


def _arrays(layers: int, experts: int, kept: int, choices: int) -> dict[str, tuple[str, tuple[int, ...]]]:
    return {
        **dict.fromkeys(("layers", "expert_bytes", "tokens", "prompt_tokens"), ("<i8", (layers,))),
        "hits": ("<i8", (layers, experts)),
        "weights": ("<f8", (layers, experts)),
        "recent": ("<i2", (layers, kept, choices)),
    }


def encode_profile(profile: Profile) -> bytes:
    layers, kept, choices = profile.recent.shape
    name = profile.model.encode(errors="replace")[:MAX_NAME]
    arrays = _arrays(layers, profile.experts, kept, choices)
    body = b"".join(getattr(profile, field).astype(kind).tobytes() for field, (kind, _) in arrays.items())
    header = _HEADER.pack(MAGIC, VERSION, layers, profile.experts, profile.top_k, kept, choices, len(name))
    return header + name + zlib.compress(body, 1)  # higher levels take far longer over ids, and save little


def decode_profile(data: bytes, name: str) -> Profile:
    """Parses and validates a profile's bytes. `name` is the file's quoted name, for error messages."""

    def damaged(cause: str) -> InputError:
        return InputError(f"the profile {name} is damaged: {cause}")

    if not data.startswith(MAGIC):
        raise InputError(f"{name} is not a profile that `strata profile` or --expert-profile wrote")
    if len(data) < _HEADER.size:
        raise damaged("it ends inside its header")
    _, version, layers, experts, top_k, kept, choices, name_bytes = _HEADER.unpack_from(data)
    if version != VERSION:
        raise InputError(f"the profile {name} has version {version}, and this release reads only {VERSION}")
    has_shape = fits_format(layers, experts) and 0 < top_k <= experts and 0 < choices <= MAX_EXPERTS
    if not has_shape or layers * kept * choices > MAX_IDS or name_bytes > MAX_NAME:
        raise damaged("its header gives impossible sizes")

    layout = _arrays(layers, experts, kept, choices)
    expected = sum(np.dtype(kind).itemsize * math.prod(shape) for kind, shape in layout.values())
    stream, start = zlib.decompressobj(), _HEADER.size + name_bytes
    try:
        body = stream.decompress(memoryview(data)[start:], expected + 1)
    except zlib.error:
        raise damaged("its contents do not decompress") from None
    if len(body) != expected or not stream.eof or stream.unused_data:
        raise damaged("it is cut short, or longer than its header says")

    arrays, offset = {}, 0
    for field, (kind, shape) in layout.items():
        arrays[field] = np.frombuffer(body, kind, math.prod(shape), offset).reshape(shape)
        offset += arrays[field].nbytes
    profile = Profile(data[_HEADER.size : start].decode(errors="replace"), top_k, **arrays)
    if not _is_possible(profile):
        raise damaged("it holds numbers that are out of range")
    return profile


def _is_possible(profile: Profile) -> bool:
    def within(array: NDArray[np.integer], least: int, most: int) -> bool:
        return not array.size or (least <= int(array.min()) and int(array.max()) <= most)

    return (
        within(profile.layers, 0, _MAX_LAYER_NUMBER)
        and bool(np.all(np.diff(profile.layers) > 0))
        and within(profile.expert_bytes, 1, _MAX_COUNT)
        and all(within(counts, 0, _MAX_COUNT) for counts in (profile.tokens, profile.prompt_tokens, profile.hits))
        and bool(np.isfinite(profile.weights).all())
        and within(profile.recent, -1, profile.experts - 1)
        and profile.recent.shape[1] <= int(profile.tokens.max())
    )
