"""The manual's examples run, and its links lead somewhere."""

import re
from pathlib import Path

import pytest

import bayesops as bo

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.MULTILINE | re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [p for p in PAGES if examples(p)], ids=lambda page: page.name)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    scope = {"__name__": "__main__"}
    exec(compile("\n".join(examples(page)), page.name, "exec"), scope)
    assert scope["bo"] is bo


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text("utf-8"), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), anchor


def test_the_reference_lists_exactly_the_public_names():
    public = {
        f"{module.__name__}.{name}": getattr(module, name)
        for module in (bo, bo.ops, bo.datasets)
        for name in set(module.__all__) - {"__version__", "ops", "datasets"}
    }
    reference = (ROOT / "docs" / "api.md").read_text("utf-8")
    assert set(re.findall(r"^::: (.*)", reference, re.MULTILINE)) == set(public)
    assert all(value.__doc__ for value in public.values())
