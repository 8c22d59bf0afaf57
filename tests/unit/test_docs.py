"""The manual keeps up with the code."""

import re
import runpy

import pytest

from harness import ROOT
from rankrun.cli.commands import COMMANDS
from rankrun_preflight.codes import CODES

PAGES = [ROOT / "README.md", ROOT / "benchmarks/README.md", *sorted((ROOT / "docs").glob("*.md"))]
GENERATED = runpy.run_path(str(ROOT / "docs/generate.py"))["PAGES"]


@pytest.mark.parametrize("name", GENERATED)
def test_a_generated_page_is_up_to_date(name):
    assert (ROOT / "docs" / name).read_text() == GENERATED[name](), "run `make docs`"


def test_every_option_is_documented():
    page = (ROOT / "docs/options.md").read_text()
    options = {option.name for command in COMMANDS.values() for option in command.options}
    assert [name for name in options if not re.search(rf"`--{name}[ `]", page)] == []


def test_every_finding_is_documented():
    page = (ROOT / "docs/findings.md").read_text()
    assert [code for code in CODES if f"| `{code}` |" not in page] == []


def test_the_readme_leads_to_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in PAGES[1:] if f"({page.relative_to(ROOT)}" not in readme] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text).replace(" ", "-") for text in headings], file
