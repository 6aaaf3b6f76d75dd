"""Parses the header of one GGUF file, trusting no number in it.

Little-endian throughout: "GGUF", u32 version, u64 tensors, u64 keys; each key and its typed value; each tensor's name,
dimensions (innermost first), type and offset; padding to the alignment; the tensors' bytes.
"""

import math
import mmap
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from strata_core.util.errors import ModelFileError, file_error
from strata_core.weights.types import KNOWN_BY_ID

# Each is far above any real model's, and low enough that a damaged header costs little time or memory.
MAX_HEADER_BYTES = 256 << 20
MAX_TEXT_BYTES = 64 << 20  # a whole tokenizer.json may be one value
MAX_NAME_BYTES = 1024
MAX_KEYS = 1 << 14
MAX_TENSORS = 1 << 16
MAX_ARRAY_LENGTH = 1 << 21
MAX_STRINGS = 1 << 21  # in all arrays together
MAX_DIMENSIONS = 4
MAX_TENSOR_WEIGHTS = 1 << 44
MAX_ALIGNMENT = 1 << 24

_U32, _U64 = struct.Struct("<I"), struct.Struct("<Q")
_STRING, _ARRAY = 8, 9
_NUMBERS = {
    code: struct.Struct(f"<{letter}")
    for code, letter in zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True)
}


@dataclass(frozen=True)
class TensorRecord:
    name: str
    shape: tuple[int, ...]  # outermost first
    type_id: int
    offset: int  # from the start of the file
    nbytes: int


@dataclass(frozen=True)
class Header:
    metadata: dict[str, Any]
    tensors: list[TensorRecord]


def parse_header(contents: mmap.mmap, path: Path) -> Header:
    """Parses a header, and checks that every tensor is aligned, lies inside the file and overlaps no other."""
    return _Parser(contents, path).header()


class _Parser:
    def __init__(self, contents: mmap.mmap, path: Path) -> None:
        self.contents = contents
        self.path = path
        self.position = 0
        self.strings_left = MAX_STRINGS

    def header(self) -> Header:
        self.signature()
        tensor_count = self.count("the number of tensors", MAX_TENSORS)
        key_count = self.count("the number of metadata keys", MAX_KEYS)
        metadata: dict[str, Any] = {}
        for _ in range(key_count):
            key = self.text("a metadata key", MAX_NAME_BYTES)
            if key in metadata:
                raise self.damaged(f"the key {key!r:.80} occurs twice")
            metadata[key] = self.value(key)
        entries = [self.tensor_entry() for _ in range(tensor_count)]
        alignment = metadata.get("general.alignment", 32)
        if type(alignment) is not int or not 8 <= alignment <= MAX_ALIGNMENT or alignment.bit_count() != 1:
            raise self.damaged(f"'general.alignment' must be a power of two from 8 to {MAX_ALIGNMENT:,}")
        return Header(metadata, self.locate(entries, alignment))

    def signature(self) -> None:
        start = self.contents[:32]
        if start.startswith(b"version https://git-lfs"):
            raise file_error(self.path, "is a Git LFS pointer, not the model: fetch it with `git lfs pull`")
        if not b"GGUF".startswith(start[:4]):
            raise file_error(self.path, f"is not a GGUF file: it starts with {start[:4]!r}")
        self.take(4)
        version = self.number(_U32)
        if version in (1 << 24, 2 << 24, 3 << 24):
            raise file_error(self.path, "is a big-endian GGUF file; only little-endian ones are supported")
        if version not in (2, 3):
            raise file_error(self.path, f"is of GGUF version {version}; only versions 2 and 3 are supported")

    def value(self, key: str) -> Any:
        code = self.number(_U32)
        if code == _STRING:
            return self.text(f"{key!r:.80}", MAX_TEXT_BYTES)
        if code != _ARRAY:
            return self.number(self.layout(code, key))
        code = self.number(_U32)
        length = self.count(f"the length of {key!r:.80}", MAX_ARRAY_LENGTH)
        if code == _STRING:
            return self.strings(length, key)
        layout = self.layout(code, key)
        return np.frombuffer(self.take(length * layout.size), layout.format).copy()

    def layout(self, code: int, key: str) -> struct.Struct:
        if code == _ARRAY:
            raise file_error(self.path, f"has nested arrays in {key!r:.80}, which are not supported")
        if code not in _NUMBERS:
            raise self.damaged(f"{key!r:.80} has the unknown value type {code}")
        return _NUMBERS[code]

    def strings(self, length: int, key: str) -> list[str]:
        self.strings_left -= length
        if self.strings_left < 0:
            raise self.damaged(f"{key!r:.80} takes the number of strings above the limit of {MAX_STRINGS:,}")
        # Vocabularies are nearly all of a header, so the usual string is read without a method call.
        contents, position, unpack = self.contents, self.position, _U64.unpack_from
        limit = min(len(contents), MAX_HEADER_BYTES) - 8 - MAX_NAME_BYTES
        strings = []
        for _ in range(length):
            if position <= limit and (size := unpack(contents, position)[0]) <= MAX_NAME_BYTES:
                start = position + 8
                position = start + size
                strings.append(contents[start:position].decode("utf-8", "replace"))
            else:
                self.position = position
                strings.append(self.text(f"a string in {key!r:.80}", MAX_TEXT_BYTES))
                position = self.position
        self.position = position
        return strings

    def tensor_entry(self) -> tuple[str, tuple[int, ...], int, int]:
        name = self.text("a tensor's name", MAX_NAME_BYTES)
        dimensions = self.number(_U32)
        if not 1 <= dimensions <= MAX_DIMENSIONS:
            raise self.damaged(f"tensor {name!r:.80} has {dimensions:,} dimensions")
        *sizes, type_id, offset = struct.unpack(f"<{dimensions}QIQ", self.take(8 * dimensions + 12))
        shape = tuple(reversed(sizes))
        if not 0 < math.prod(shape) <= MAX_TENSOR_WEIGHTS:
            raise self.damaged(f"tensor {name!r:.80} has the impossible shape {shape}")
        return name, shape, type_id, offset

    def locate(self, entries: list[tuple[str, tuple[int, ...], int, int]], alignment: int) -> list[TensorRecord]:
        base = self.position + -self.position % alignment
        entries = sorted(entries, key=lambda entry: entry[3])
        next_starts = [base + entry[3] for entry in entries[1:]] + [len(self.contents)]
        records: list[TensorRecord] = []
        end = 0
        for (name, shape, type_id, offset), next_start in zip(entries, next_starts, strict=False):
            start = base + offset
            if offset % alignment:
                raise self.damaged(f"the offset of tensor {name!r:.80} is no multiple of the alignment, {alignment}")
            if start < end:
                raise self.damaged(f"tensors {records[-1].name!r:.80} and {name!r:.80} overlap")
            if (type := KNOWN_BY_ID.get(type_id)) is None:
                nbytes = max(next_start - start, 1)  # an unknown type is taken to reach the next tensor
            elif shape[-1] % type.block_weights:
                raise self.damaged(
                    f"tensor {name!r:.80} has rows of {shape[-1]} weights, "
                    f"no multiple of {type.name}'s block of {type.block_weights}"
                )
            else:
                nbytes = math.prod(shape[:-1]) * type.row_bytes(shape[-1])
            records.append(TensorRecord(name, shape, type_id, start, nbytes))
            end = start + nbytes
        if (missing := end - len(self.contents)) > 0:
            raise file_error(self.path, f"is cut short: {missing:,} of its {end:,} bytes are missing")
        return records

    def text(self, what: str, limit: int) -> str:
        return self.take(self.count(f"the length of {what}", limit)).decode("utf-8", "replace")

    def count(self, what: str, limit: int) -> int:
        count: int = self.number(_U64)
        if count > limit:
            raise self.damaged(f"{what} is {count:,}, above the limit of {limit:,}")
        return count

    def number(self, layout: struct.Struct) -> Any:
        return layout.unpack(self.take(layout.size))[0]

    def take(self, size: int) -> bytes:
        start, self.position = self.position, self.position + size
        if (missing := self.position - len(self.contents)) > 0:
            raise file_error(self.path, f"is cut short inside its header: at least {missing:,} bytes are missing")
        if self.position > MAX_HEADER_BYTES:
            raise self.damaged(f"its header is longer than the limit of {MAX_HEADER_BYTES:,} bytes")
        return self.contents[start : self.position]

    def damaged(self, problem: str) -> ModelFileError:
        return file_error(self.path, f"is damaged: {problem}")
