"""Prints the versions of JAX and its libraries, and how many GPUs it sees."""

import json
import re
from importlib import metadata

import jax

installed = {
    each.name.lower().replace("_", "-"): each.version for each in metadata.distributions() if each.name
}
patterns = {
    "jaxlib": "jaxlib",
    "JAX plugin": r"jax-(cuda|rocm)\d+-pjrt",
    "CUDA": r"nvidia-cuda-runtime(-cu\d+)?",
    "NCCL": r"nvidia-nccl-cu\d+",
}
found = {
    title: ", ".join(version for name, version in installed.items() if re.fullmatch(pattern, name))
    for title, pattern in patterns.items()
}
has_plugin = bool(found["JAX plugin"])
# Without the plugin, any CUDA libraries belong to another framework.
versions = {"jax": jax.__version__, **(found if has_plugin else {"jaxlib": found["jaxlib"]})}
gpus = sum(device.platform == "gpu" for device in jax.devices())
print(json.dumps({"versions": versions, "supports_gpus": has_plugin or gpus > 0, "gpus": gpus}))
