"""Draws docs/speed.svg, the README's chart, from the first table of docs/benchmarks.md."""

import re
from collections.abc import Iterator
from pathlib import Path

DOCS = Path(__file__).parents[1] / "docs"
ALL_MIB = 16740  # of the timing model's experts
LEFT, TOP, WIDTH, HEIGHT = 50, 40, 560, 250  # of the plot, in a picture of 640 by 340
ENGINES = ("Strata Core", "#0072b2", -12), ("llama.cpp", "#d55e00", 16)  # with the labels' offset from their points


def decode_rates(page: str) -> dict[int, tuple[float, float]]:
    """Ours and llama.cpp's, by MiB of experts in VRAM."""
    rows = re.findall(r"^\| decode, tok/s \| (\S+) \| ([\d.]+) [^|]*\| ([\d.]+) ", page, re.MULTILINE)
    sizes = (ALL_MIB if cache == "all" else int(cache.replace(",", "")) for cache, _, _ in rows)
    return dict(
        sorted((size, (float(ours), float(theirs))) for size, (_, theirs, ours) in zip(sizes, rows, strict=True))
    )


def elements(rates: dict[int, tuple[float, float]]) -> Iterator[str]:
    most = 100 * (int(max(map(max, rates.values()))) // 100 + 1)

    def x(mib: float) -> float:
        return round(LEFT + WIDTH * mib / (1.04 * ALL_MIB), 1)

    def y(rate: float) -> float:
        return round(TOP + HEIGHT * (1 - rate / most), 1)

    def text(left: float, top: float, words: str, anchor: str = "middle", colour: str = "#333") -> str:
        return f'<text x="{left:g}" y="{top:g}" dy="4" text-anchor="{anchor}" fill="{colour}">{words}</text>'

    yield '<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 640 340" font-family="sans-serif" font-size="13">'
    yield '<rect width="640" height="340" fill="#fff"/>'
    yield text(LEFT, 18, "Tokens decoded a second on an H100", "start")
    yield text(LEFT + WIDTH / 2, 326, "Experts in VRAM")
    for rate in range(0, most + 1, 100):
        yield f'<path d="M{LEFT} {y(rate)}h{WIDTH}" stroke="#e4e4e4"/>'
        yield text(LEFT - 8, y(rate), str(rate), "end")
    for mib in rates:
        yield text(x(mib), TOP + HEIGHT + 14, "all" if mib == ALL_MIB else f"{mib / 1024:g} GiB")
    for column, (name, colour, offset) in enumerate(ENGINES):
        points = [(x(mib), y(pair[column]), pair[column]) for mib, pair in rates.items()]
        corners = " ".join(f"{left},{top}" for left, top, _ in points)
        yield f'<polyline points="{corners}" fill="none" stroke="{colour}" stroke-width="2.5"/>'
        for left, top, value in points:
            yield f'<circle cx="{left}" cy="{top}" r="4" fill="{colour}"/>'
            yield text(left, top + offset, f"{value:.0f}", colour=colour)
        (left, top, _), (right, end, _) = points[-2:]
        yield text((left + right) / 2, (top + end) / 2 + 1.8 * offset, name, colour=colour)
    yield "</svg>\n"


def chart() -> str:
    return "\n".join(elements(decode_rates((DOCS / "benchmarks.md").read_text())))


if __name__ == "__main__":
    (DOCS / "speed.svg").write_text(chart())
