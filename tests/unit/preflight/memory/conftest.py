import json
from pathlib import Path

import pytest

from harness.model_configs import model_from  # noqa: F401 - a fixture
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
