"""Draws the hit rate against the cache's size, in text and in SVG."""

from collections.abc import Iterator, Sequence
from html import escape

from strata_core.experts.profiles.curve import Point
from strata_core.util.sizes import format_size

SVG_START = '<svg xmlns="http://www.w3.org/2000/svg" class="strata-profile"'
_COLUMNS = 50
_LEFT, _TOP, _WIDTH, _HEIGHT = 60, 50, 520, 300  # of the plot, in a picture of 640 by 400
_LINES = (
    ("best", "best possible", "#666", "2 3"),
    ("policy", "our policy", "#0072b2", ""),
    ("lru", "LRU", "#d55e00", "7 3"),
)


def text_chart(points: Sequence[Point]) -> Iterator[str]:
    """Yields the lines of a chart with a bar for each size. It is ASCII, which any terminal shows."""
    labels = [format_size(point.nbytes) for point in points]
    margin = max(map(len, labels))
    for label, point in zip(labels, points, strict=True):
        lru, policy, best = (round(rate * _COLUMNS) for rate in (point.lru, point.policy, point.best))
        bar = list("|" + ("#" * policy).ljust(best, ".").ljust(_COLUMNS))
        bar[lru] = "L"
        yield f"{label:>{margin}} {''.join(bar).rstrip()}"
    yield " " * margin + " +" + "---------+" * (_COLUMNS // 10)
    yield " " * margin + " 0%" + "".join(f"{share}%".rjust(10) for share in range(20, 101, 20))
    yield " " * margin + " # our policy   L where LRU ends   . up to the best possible"


def svg_chart(points: Sequence[Point], suggestion: Point, title: str) -> str:
    """Returns the hit-rate curves as SVG. The last point must be the largest cache."""

    def x(nbytes: float) -> str:
        return f"{_LEFT + _WIDTH * nbytes / points[-1].nbytes:.1f}"

    def y(rate: float) -> str:
        return f"{_TOP + _HEIGHT * (1 - rate):.1f}"

    def text(left: object, top: object, words: str, anchor: str = "middle") -> str:
        shown = escape("".join(letter if letter.isprintable() else " " for letter in words))  # XML has no controls
        return f'<text x="{left}" y="{top}" dy="4" text-anchor="{anchor}">{shown}</text>'

    parts = [
        f'{SVG_START} viewBox="0 0 640 400" font-family="sans-serif" font-size="12">',
        '<rect width="640" height="400" fill="#fff"/>',
        text(320, 18, title),
        text(320, 385, "size of the expert cache"),
    ]
    for quarter in range(5):
        share, nbytes = quarter / 4, points[-1].nbytes * quarter / 4
        parts.append(f'<path d="M{_LEFT} {y(share)}h{_WIDTH}M{x(nbytes)} {_TOP}v{_HEIGHT}" stroke="#ddd"/>')
        parts += text(_LEFT - 8, y(share), f"{share:.0%}", "end"), text(x(nbytes), 364, format_size(nbytes))
    parts.append(f'<path d="M{x(suggestion.nbytes)} {_TOP}v{_HEIGHT}" stroke="#000"/>')
    parts.append(text(x(suggestion.nbytes), _TOP - 10, "suggested"))
    for row, (field, name, colour, dashes) in enumerate(_LINES):
        stroke = f'fill="none" stroke="{colour}" stroke-width="2" stroke-dasharray="{dashes or "none"}"'
        corners = " ".join(f"{x(point.nbytes)},{y(getattr(point, field))}" for point in points)
        parts.append(f'<polyline points="{corners}" {stroke}/>')
        parts += f'<path d="M456 {295 + 18 * row}h30" {stroke}/>', text(492, 295 + 18 * row, name, "start")
    return "\n".join([*parts, "</svg>\n"])
