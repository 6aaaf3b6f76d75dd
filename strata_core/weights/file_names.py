"""What the names of GGUF files tell: shards, quants, and the companion files that are published beside a model."""

import glob
import re
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

SHARD_NAME = re.compile(r"(.*)-([0-9]{5})-of-([0-9]{5})\.gguf", re.DOTALL)
QUANT = re.compile(r"(?<![a-z0-9])(?:[it]?q[0-9]\w*|b?f16|f32|mxfp4\w*)(?=[.-])", re.IGNORECASE | re.ASCII)
# llama.cpp's converter starts names with these when it writes an n-gram table and the rest of its model apart.
TABLE_PREFIX, NO_TABLE_PREFIX = "ple-", "no-ple-"
MTP_PREFIX = "mtp-"

_COMPANION = re.compile(rf"mmproj|^(mtp|eagle3|dflash|dspark)-|^{TABLE_PREFIX}", re.IGNORECASE)
_IMATRIX = re.compile(r"(^|[-._])imatrix([-._]|$)", re.IGNORECASE)
_FLOATS = re.compile(r"(?<![a-z0-9])(b?f16|f32)(?![a-z0-9])", re.IGNORECASE)
_PREFERRED = "Q4_K_M Q4_K_XL Q4_K_L Q4_K_S Q4_K MXFP4 MXFP4_MOE IQ4_XS IQ4_NL Q4_1 Q4_0 Q8_0"


def is_model(path: str) -> bool:
    """Tells a model's file from a vision tower, a draft head, an n-gram table or an importance matrix."""
    name = PurePosixPath(path).name
    is_imatrix = _IMATRIX.search(name) and not QUANT.search(name)  # with a quant, it is a model made by one
    return name.endswith(".gguf") and not (name.startswith(".") or _COMPANION.search(name) or is_imatrix)


def with_quant(names: Iterable[str], quant: str) -> str | None:
    """A quant must be a whole word of the name, so F16 is not BF16. The shortest name wins: Q4_K_M is not UD-Q4_K_M."""
    word = re.compile(rf"(?<![a-z0-9]){re.escape(quant)}(?![a-z0-9_])", re.IGNORECASE)
    return min(filter(word.search, names), key=lambda name: (len(name), name), default=None)


def by_preference(names: Iterable[str], first: Iterable[str] = ()) -> list[str]:
    """Sorts names by quant: those in `first`, those of 4 bits, Q8_0, the other quants, and last the float types."""
    rest = sorted(names, key=lambda name: (bool(_FLOATS.search(name)), name))
    preferred = filter(None, (with_quant(rest, quant) for quant in (*first, *_PREFERRED.split())))
    return list(dict.fromkeys([*preferred, *rest]))


def companions(model: str, paths: Iterable[str], prefix: str) -> list[str]:
    """Returns the paths whose names start with `prefix`, with the likeliest for this model's file first."""
    name = SHARD_NAME.sub(r"\1.gguf", PurePosixPath(model).name).removeprefix(NO_TABLE_PREFIX)
    found = (path for path in paths if PurePosixPath(path).name.startswith(prefix))
    return by_preference(found, first=[name.removesuffix(".gguf"), *QUANT.findall(name)[-1:]])


def companions_beside(model: Path, prefix: str) -> list[Path]:
    """Returns such files near a model. A repository may have a folder for each quant, and one for its MTP heads."""
    folders = [folder / inner for folder in model.absolute().parents[:2] for inner in ("", "MTP")]
    return [
        folder / name
        for folder in folders
        for name in companions(model.name, glob.glob("*.gguf", root_dir=folder), prefix)  # noqa: PTH207 - Path's may raise
    ]
