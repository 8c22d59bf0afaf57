"""The pytest plug-in, which runs a test marked `ranks(N)` on N ranks.

Every pytest run loads this module, so it imports nothing until a test has the marker. From then on:

    runner.py         in pytest's process, puts a job in place of each such test's fixtures and body
    marker.py         reads the marker, and imports.py what the test imports
    launcher.py       talks to a launcher that serves the whole session
    launcher_main.py  is that launcher, and keeps its forkservers from one job to the next
    rank.py           in each rank, runs the one test in a pytest session of its own; rank_main.py starts it
    results.py        turns the ranks' reports and the job's verdict into one result

They exchange a test's request and its results as files in a directory under pytest's temporary one.
"""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import pytest


def pytest_addoption(parser: "pytest.Parser") -> None:
    parser.addini("ranks_timeout", "Seconds after which a test with the ranks marker is stopped.", default="")


def pytest_configure(config: "pytest.Config") -> None:
    config.addinivalue_line(
        "markers", "ranks(n, timeout=None, **options): run the test on n ranks, with rankrun."
    )


def pytest_collection_finish(session: "pytest.Session") -> None:
    if marked := [item for item in session.items if item.get_closest_marker("ranks")]:
        from rankrun.pytest_plugin.runner import Runner

        session.config.pluginmanager.register(Runner(session.config, marked))
