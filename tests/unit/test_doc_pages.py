"""The docs' links resolve, and the reference matches the docstrings."""

import re
import runpy
from pathlib import Path

import pytest

import rondel

ROOT = Path(__file__).resolve().parents[2]
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), ROOT / "tests/README.md"]


def without_samples(page):
    return re.sub(r"(?ms)^```.*?^```", "", page.read_text())


def anchors(page):
    """Return the anchors that GitHub gives to the page's headings."""
    headings = re.findall(r"(?m)^#+ (.*)", without_samples(page))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", sorted(PAGES), ids=lambda page: str(page.relative_to(ROOT)))
def test_every_relative_link_resolves(page):
    broken = []
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", without_samples(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert not broken


@pytest.fixture(scope="module")
def script():
    return runpy.run_path(str(ROOT / "scripts/write_reference.py"))


def test_the_reference_is_current(script):
    assert script["PAGE"].read_text() == script["page"](), "run `make docs`"


def test_the_table_of_conflicts_is_current():
    script = runpy.run_path(str(ROOT / "scripts/write_compatibility.py"))
    assert script["table"]() in script["PAGE"].read_text(), "run `make docs`"


def test_every_public_name_has_a_docstring(script):
    entries = re.split(r"(?m)^#+ ", script["page"]())
    bare = [entry.partition("\n")[0] for entry in entries if script["MISSING"] in entry]
    arrays = {name: getattr(rondel, name) for name in rondel.__all__}
    bare += [f"rondel.{name}" for name, v in arrays.items() if callable(v) and not v.__doc__]
    assert not bare
