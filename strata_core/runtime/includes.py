"""Hashes a C++ source with the headers that it includes, without running a compiler."""

import hashlib
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

_INCLUDE = re.compile(rb'#[ \t]*include[ \t]*(["<])([^">\n]+)[">]')


def source_digest(source: Path, include_path: Sequence[Path], generated: Mapping[str, bytes]) -> str:
    """Hashes the contents, not the locations, of a source and its headers, so checkouts with the same files agree.

    `generated` maps the name of each header that is not yet on disk to bytes that determine its text. Every #include
    counts, even under a false #if. One that names a macro is not followed. A header that is not found here belongs
    to the compiler or the vendor, and the toolchain's identity stands for it.
    """
    digest, seen = hashlib.sha256(), set()

    def add(name: str, folders: Sequence[Path]) -> None:
        if name in generated:
            digest.update(hashlib.sha256(generated[name]).digest())
            return
        path = next(filter(Path.is_file, (folder / name for folder in folders)), None)
        if path is None or (normal := os.path.normpath(path)) in seen:
            return
        seen.add(normal)
        text = path.read_bytes()
        digest.update(hashlib.sha256(text).digest())
        for bracket, header in _INCLUDE.findall(text):
            # A compiler looks for a quoted name beside the including file first.
            add(os.fsdecode(header), [path.parent, *include_path] if bracket == b'"' else include_path)

    add(source.name, [source.parent])
    return digest.hexdigest()
