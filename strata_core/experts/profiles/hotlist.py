"""ds4's hotlist: `#` lines, then a row of layer, expert, hits and weight for each expert, hottest first."""

import re
from collections.abc import Iterator

from strata_core.experts.profiles.profile import Profile
from strata_core.util.errors import InputError
from strata_core.util.files import decode_text
from strata_core.weights.experts import ExpertSet

MAX_BYTES, _MAX_LINES = 16 << 20, 1 << 19
_TITLE = "# ds4 expert hotlist"
_LINE = re.compile(r"\S.*")
_ROW = re.compile(r"([0-9]{1,20})\s+([0-9]{1,20})\s+([0-9]{1,20})(?!\S)")
_VERSION = re.compile(r"#\s*ds4\s+expert\s+hotlist\s+v(\S+)", re.IGNORECASE)
_SHAPE = re.compile(r"#\s*(layers|experts)\s+([0-9]{1,20})\s*", re.IGNORECASE | re.ASCII)


def encode_hotlist(profile: Profile) -> bytes:
    rows = profile.rows()
    lines = [
        f"{_TITLE} v1",
        # ds4 reads 255 bytes at a time, and would take the rest of a longer line for a row.
        f"# model {' '.join(''.join(c if c.isprintable() else ' ' for c in profile.model).split()):.60}",
        f"# layers {profile.layers[-1] + 1}",
        f"# experts {profile.experts}",
        f"# layer_records {profile.tokens.sum()}",
        f"# selections {profile.hits.sum()}",
        "# columns: layer expert hits weight",
        *(f"{layer} {expert} {hits} {weight:.17g}" for layer, expert, hits, weight in rows),
    ]
    return "".join(line + "\n" for line in lines).encode()


def has_hotlist_title(start: bytes) -> bool:
    """Checks a file's first bytes for the title. Only ASCII is kept, which suits any encoding or a cut character."""
    return bool(_VERSION.match(start.replace(b"\0", b"").decode("ascii", "ignore").lstrip()))


def describe(experts: ExpertSet) -> str:
    return f"this one has {experts.count} experts in each of layers {min(experts.layers)} to {max(experts.layers)}"


def layer_counts(experts: ExpertSet) -> tuple[int, int]:
    """Returns the number of layers without and with the dense ones, since other programs' files may give either."""
    return len(experts.layers), max(experts.layers) + 1


def hotlist_pairs(data: bytes, name: str, experts: ExpertSet) -> Iterator[tuple[int, int]]:
    """Yields (layer, expert) for each row that has hits, in the file's order, which is ds4's order of loading."""
    text = decode_text(data, name)
    if text.count("\n") > _MAX_LINES:
        raise InputError(f"{name} is not a profile or a hotlist: it has more than {_MAX_LINES:,} lines")

    def refusal(line: re.Match[str], cause: str) -> InputError:
        number = text.count("\n", 0, line.start()) + 1
        return InputError(f"line {number} of {name}, {line[0].rstrip()[:60]!r}, {cause}")

    is_hotlist, other_shape, foreign = False, None, f"is for another model: {describe(experts)}"
    shapes = {"layers": layer_counts(experts), "experts": (experts.count,)}
    for line in _LINE.finditer(text):
        if row := _ROW.match(line[0]):
            is_hotlist, (layer, expert, hits) = True, map(int, row.groups())
            if hits and (layer not in experts.layers or expert >= experts.count):
                raise refusal(line, foreign)
            if hits:
                yield layer, expert
        elif not line[0].startswith("#"):
            raise refusal(line, "is not a row of a hotlist, which starts with three integers: layer, expert and hits")
        elif version := _VERSION.match(line[0]):
            is_hotlist = True
            if version[1] != "1":
                raise refusal(line, "gives a version of the hotlist that is not known: only v1 is")
        elif (shape := _SHAPE.fullmatch(line[0])) and int(shape[2]) not in shapes[shape[1].lower()]:
            other_shape = other_shape or line
    if other_shape:  # a smaller model's rows all fit, so only its header gives it away
        raise refusal(other_shape, foreign)
    if not is_hotlist:
        raise InputError(f"{name} is not a profile or a hotlist: it has no rows")
