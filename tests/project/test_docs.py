"""The manual keeps up with the code."""

import re

import pytest

from harness import ROOT
from rankrun.cli.options import LAUNCH
from rankrun_preflight.devices.check import CODES as DEVICE_CODES

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
MANUAL = "\n".join(page.read_text() for page in PAGES)

TABLES = "".join(
    (ROOT / f"docs/{page}.md").read_text()
    for page in (
        "findings",
        "symmetry",
        "reachability",
        "devices",
        "known-issues",
        "ray",
        "watch",
        "logs",
        "scan",
    )
)


def test_every_option_is_documented():
    assert [option.name for option in LAUNCH if f"--{option.name}" not in MANUAL] == []


def test_every_documented_finding_exists_and_the_reverse():
    source = "\n".join(
        path.read_text() for part in ("launcher", "preflight") for path in (ROOT / part).rglob("*.py")
    )
    documented = set(re.findall(r"^\| `([a-z]+(?:-[a-z]+)+)` \|", TABLES, re.MULTILINE))
    made = re.findall(
        r'"([a-z]+(?:-[a-z]+)+)",\s+(?:"error"|"warning"|severity)|code, headline = \(?\s*"([a-z-]+)"', source
    )
    assert {one or other for one, other in made} | set(DEVICE_CODES) <= documented
    assert [code for code in documented if f'"{code}"' not in source] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
