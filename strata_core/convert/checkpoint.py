"""Reads a checkpoint's folder: its JSON files, and its safetensors as views of the mapped files."""

import json
import math
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from strata_core.util.errors import file_error, quoted
from strata_core.weights.shards import map_file

INDEX = "model.safetensors.index.json"
MAX_JSON_BYTES = 256 << 20

# NumPy has no bfloat16, so its bits are held as uint16 until `as_float32`.
_DTYPES: dict[str, np.dtype[Any]] = {"F32": np.dtype("<f4"), "F16": np.dtype("<f2"), "BF16": np.dtype("<u2")}


def as_float32(stored: NDArray[Any]) -> NDArray[np.float32]:
    if stored.dtype == _DTYPES["BF16"]:
        return (stored.astype(np.uint32) << 16).view(np.float32)
    return stored.astype(np.float32)


def read_json(path: Path) -> dict[str, Any]:
    with map_file(path) as contents:
        return _parse_json(contents[:MAX_JSON_BYTES], path)


def _parse_json(text: bytes, path: Path) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise file_error(path, f"is damaged: its JSON cannot be parsed ({error})") from None
    if not isinstance(value, dict):
        raise file_error(path, "is damaged: its JSON is not an object")
    return value


def weight_files(folder: Path) -> list[str]:
    if not (folder / INDEX).exists():
        return ["model.safetensors"]
    files = read_json(folder / INDEX).get("weight_map")
    if not isinstance(files, dict):
        raise file_error(folder / INDEX, "is damaged: it has no 'weight_map'")
    for name in files.values():
        if not isinstance(name, str) or Path(name).name != name:
            raise file_error(folder / INDEX, f"names {quoted(name)}, which is not a file in its folder")
    return sorted(set(files.values()))


def read_tensors(folder: Path) -> dict[str, NDArray[Any]]:
    tensors: dict[str, NDArray[Any]] = {}
    for file in weight_files(folder):
        for name, tensor in _read_safetensors(folder / file).items():
            if name in tensors:
                raise file_error(folder / file, f"holds a second tensor named {name!r}")
            tensors[name] = tensor
    return tensors


def _read_safetensors(path: Path) -> dict[str, NDArray[Any]]:
    """Maps a safetensors file: a u64 length, that much JSON, then the data, from whose start the offsets count."""
    contents = map_file(path)
    base = 8 + int.from_bytes(contents[:8], "little")
    if base > min(len(contents), MAX_JSON_BYTES):
        raise file_error(path, "is not a safetensors file, or is cut short inside its header")
    entries = _parse_json(contents[8:base], path)
    entries.pop("__metadata__", None)
    places = {name: _place(path, name, entry) for name, entry in entries.items()}
    end = base + max((stop for *_, stop in places.values()), default=0)
    if end > len(contents):
        raise file_error(path, f"is cut short: {end - len(contents):,} of its {end:,} bytes are missing")
    data = np.frombuffer(contents, np.uint8)[base:]
    return {name: data[start:stop].view(dtype).reshape(shape) for name, (dtype, shape, start, stop) in places.items()}


def _place(path: Path, name: str, entry: object) -> tuple[np.dtype[Any], list[int], int, int]:
    match entry:
        case {"dtype": str(dtype)} if dtype not in _DTYPES:
            raise file_error(path, f"stores tensor {name!r} as {dtype!r}; only {', '.join(_DTYPES)} can be converted")
        case {"dtype": str(dtype), "shape": list(shape), "data_offsets": [int(start), int(stop)]} if (
            len(shape) <= 4
            and all(type(size) is int and size > 0 for size in shape)
            and 0 <= start == stop - math.prod(shape) * _DTYPES[dtype].itemsize
        ):
            return _DTYPES[dtype], shape, start, stop
    raise file_error(path, f"is damaged: the shape and offsets of tensor {name!r} do not agree")
