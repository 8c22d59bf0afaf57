import json
import math

import pytest

from harness.model_configs import no_real_hub  # noqa: F401 - a fixture

BYTES = {"F32": 4, "I32": 4, "I64": 8, "BF16": 2, "F16": 2, "U8": 1, "I8": 1, "F8_E4M3": 1, "BOOL": 1}


@pytest.fixture
def llama():
    """Llama 3 70B."""
    return {
        "model_type": "llama",
        "hidden_size": 8192,
        "intermediate_size": 28672,
        "num_hidden_layers": 80,
        "num_attention_heads": 64,
        "num_key_value_heads": 8,
        "vocab_size": 128256,
    }


@pytest.fixture
def read(model_from):
    return model_from


@pytest.fixture
def save_weights(tmp_path):
    """Write a safetensors file of zeros from {name: (dtype, *shape)}."""

    def save(name, tensors):
        header, end = {"__metadata__": {"format": "pt"}}, 0
        for key, (dtype, *shape) in tensors.items():
            start, end = end, end + BYTES[dtype] * math.prod(shape)
            header[key] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
        text = json.dumps(header).encode()
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(len(text).to_bytes(8, "little") + text + bytes(end))
        return path

    return save
