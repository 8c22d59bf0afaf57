import json
import shlex

import pytest

from rankrun_preflight.memory.reading import read_script


@pytest.fixture(autouse=True)
def _in_empty_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def write(tmp_path):
    """Save a dict as JSON, or text as it is."""

    def write(name, content):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(content if isinstance(content, str) else json.dumps(content))
        return name

    return write


@pytest.fixture
def read():
    def read(command, world_size=8, **environ):
        target, *arguments = shlex.split(command)
        return read_script(target, arguments, environ, world_size)

    return read
