import json
from pathlib import Path

import pytest

from rankrun_preflight.memory.models import read_model

DATA = Path(__file__).parent / "data"


@pytest.fixture(scope="session")
def llama_70b_file():
    return DATA / "llama3_70b.json"


@pytest.fixture(scope="session")
def llama_70b(llama_70b_file):
    return read_model(str(llama_70b_file))


@pytest.fixture
def llama_70b_values(llama_70b_file):
    return json.loads(llama_70b_file.read_text())


@pytest.fixture
def model_from(tmp_path):
    """Read a model from a config given as a dict, as text or as bytes."""

    def read(config):
        text = json.dumps(config) if isinstance(config, dict) else config
        (tmp_path / "config.json").write_bytes(text.encode() if isinstance(text, str) else text)
        return read_model(str(tmp_path))

    return read
