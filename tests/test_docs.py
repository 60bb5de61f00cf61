"""The manual lists every finding code, and its links lead somewhere."""

import ast
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def codes_in_the_source():
    """A code is the first hyphenated word given to a call that makes a finding."""
    for path in (ROOT / "mnlaunch").rglob("*.py"):
        for call in ast.walk(ast.parse(path.read_text())):
            if isinstance(call, ast.Call) and re.search("[fF]inding|fault|report", ast.unparse(call.func)):
                words = [arg.value for arg in call.args[:2] if isinstance(arg, ast.Constant)]
                yield from [word for word in words if re.fullmatch(r"[a-z]+(-[a-z]+)+", str(word))][:1]


def test_every_code_is_listed():
    listed = set(re.findall(r"^\| `([a-z-]+)` \|", (ROOT / "docs/findings.md").read_text(), re.M))
    listed |= set(re.findall(r"^\| `([a-z-]+)` \|", (ROOT / "docs/explain.md").read_text(), re.M))
    used = set(codes_in_the_source())
    assert len(used) > 60
    assert used <= listed


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
