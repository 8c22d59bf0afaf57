"""The manual keeps up with the code."""

import re

import pytest

from harness import ROOT
from rankrun.config.options import LAUNCH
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
    assert [code for code in documented if f"`{code}`" not in (ROOT / "docs/findings.md").read_text()] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text).replace(" ", "-") for text in headings], file
