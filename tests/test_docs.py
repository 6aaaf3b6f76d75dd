"""The pages' links lead somewhere, and the chart shows the table's figures."""

import re
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors(page):
    return {
        re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in re.findall(r"(?m)^#+ (.*)", prose(page))
    }


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for name, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / name if name else page
        assert target.exists() and (not anchor or anchor in anchors(target)), (name, anchor)


def test_the_readme_lists_every_page():
    assert set(re.findall(r"(?m)^\| \[.*?\]\(docs/(\S+?)\)", prose(PAGES[0]))) == {page.name for page in PAGES[1:]}


def test_the_chart_is_current():
    drawn = runpy.run_path(str(ROOT / "benchmarks" / "chart.py"))["chart"]()
    assert (ROOT / "docs" / "speed.svg").read_text() == drawn, "run benchmarks/chart.py"
