import sys
from xml.etree import ElementTree

import pytest


class Suite:
    """Runs the real pytest in a lab, without the plug-ins that happen to be installed, which take time."""

    def __init__(self, lab):
        self._lab = lab
        lab.environ.update(PYTEST_DISABLE_PLUGIN_AUTOLOAD="1", COLUMNS="200")

    def start(self, words="", **options):
        own = "-p rankrun.pytest_plugin --strict-markers --junitxml junit.xml --basetemp .tmp"
        return self._lab.start(f"-m pytest {own} {words}", command=(sys.executable,), **options)

    @property
    def results(self):
        """Each test's name, with how it ended and the message for that."""
        cases = ElementTree.parse(self._lab.folder / "junit.xml").iter("testcase")
        return {case.get("name"): " ".join(map(_describe, case)).strip() or "passed" for case in cases}


def _describe(element):
    kind = "xfailed" if element.get("type") == "pytest.xfail" else element.tag
    return f"{kind}: {element.get('message')}" if "message" in element.attrib else ""


@pytest.fixture
def suite(lab):
    return Suite(lab)
