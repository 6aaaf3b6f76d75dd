"""Draws docs/speed.svg, the README's chart, from the ratios to llama.cpp in the tables of docs/benchmarks.md."""

import re
from collections.abc import Iterator
from pathlib import Path

DOCS = Path(__file__).parents[1] / "docs"
SERIES = ("Every expert in VRAM", "#0072b2"), ("4,096 MiB of experts in VRAM", "#e69f00")
WIDTH, LEFT, TOP, UNIT, BAR = 640, 180, 78, 96, 13  # in pixels; UNIT is the length of a ratio of 1


def both_caches(workload: str) -> tuple[str, ...]:
    return f"{workload} | all", f"{workload} | 4,096"


# Under each heading, a label and the first cells of the table row for each of its bars, in the order of SERIES.
GROUPS: dict[str, dict[str, tuple[str, ...]]] = {
    "Up to 4,096 tokens of context": {
        "Decode": both_caches("decode, tok/s"),
        "Prompt of 158 tokens": both_caches("prompt158, ms"),
        "Prompt of 452 tokens": both_caches("prompt452, ms"),
        "Prompt of 4,096 tokens": both_caches("prompt4096, tok/s"),
        "Turn of 24 tokens": both_caches("turn24, ms"),
    },
    "32,768 tokens of context": {
        "Decode": both_caches("deep_decode, tok/s"),
        "Prompt that fills it": both_caches("long_prompt, tok/s"),
        "Turn of 24 tokens": both_caches("deep_turn24, ms"),
        "Turn of 200 tokens": both_caches("deep_turn200, ms"),
    },
    "131,072 tokens, int8 KV": {
        "Decode": ("| decoding there",),
        "Prompt that fills it": ("Qwen3-30B-A3B, 131,072 tokens, int8 KV | filling it",),
    },
}


def ratio(page: str, first_cells: str) -> float:
    """Returns the last cell of the first table row that starts with these cells."""
    row = re.search(rf"^\| {re.escape(first_cells)} \|.*\| ([\d.]+) \|$", page, re.MULTILINE)
    if not row:
        raise SystemExit(f"docs/benchmarks.md has no row that starts with '{first_cells}'")
    return float(row[1])


def text(x: float, y: float, words: str, attributes: str = "") -> str:
    return f'<text x="{x:g}" y="{y:g}" dy="4"{attributes and " "}{attributes}>{words}</text>'


def box(x: float, y: float, width: float, colour: str) -> str:
    return f'<rect x="{x:g}" y="{y:g}" width="{width:g}" height="{BAR - 1}" fill="{colour}"/>'


def legend() -> Iterator[str]:
    yield text(12, 16, "Speed relative to llama.cpp, with Qwen3-30B-A3B's shapes on an H100", 'font-weight="bold"')
    for index, (name, colour) in enumerate(SERIES):
        yield box(12 + 180 * index, 34, BAR - 1, colour)
        yield text(30 + 180 * index, 40, name)
    yield text(LEFT + UNIT, TOP - 12, "llama.cpp = 1", 'text-anchor="middle"')


def bar(y: float, value: float, colour: str) -> Iterator[str]:
    """The label of a bar that falls short of 1 stands clear of llama.cpp's line."""
    yield box(LEFT, y, UNIT * value, colour)
    words, style = (f"{value:.2f}", "") if value >= 1 else (f"{value:.2f}, slower", ' fill="#b00" font-weight="bold"')
    yield text(LEFT + UNIT * max(value, 1) + 5, y + BAR / 2 - 1, words, f'font-size="12"{style}')


def chart() -> str:
    page, elements, y = (DOCS / "benchmarks.md").read_text(), list(legend()), TOP
    for heading, workloads in GROUPS.items():
        elements.append(text(12, y + 8, heading, 'font-weight="bold"'))
        y += 22
        for label, rows in workloads.items():
            elements.append(text(LEFT - 8, y + len(rows) * BAR / 2, label, 'text-anchor="end"'))
            for row, (_, colour) in zip(rows, SERIES, strict=False):
                elements += bar(y, ratio(page, row), colour)
                y += BAR
            y += 7
    size = f'viewBox="0 0 {WIDTH} {y + 4}" width="{WIDTH}" height="{y + 4}"'
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13" fill="#333">',
        '<rect width="100%" height="100%" fill="#fff"/>',
        *elements,
        f'<path d="M{LEFT + UNIT} {TOP - 2}V{y}" stroke="#333" stroke-dasharray="4 3"/>',
        "</svg>\n",
    ]
    return "\n".join(lines)


if __name__ == "__main__":
    (DOCS / "speed.svg").write_text(chart())
