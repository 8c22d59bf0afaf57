"""Compares the job's own modules, the packages that it imports, and the libraries beneath them."""

import re
from collections.abc import Collection, Mapping

from rankrun_preflight.findings import Finding, Severity
from rankrun_preflight.ranksets import Node
from rankrun_preflight.script.imports import MISSING, OWN
from rankrun_preflight.symmetry.grouping import (
    Entries,
    advice,
    differences,
    disagreement,
    distinct_entries,
    shortfall,
)

_NCCL = r"nvidia-nccl-cu\d+"
_LIBTPU = r"libtpu(-nightly)?"
_NEURON = r"libneuronxla|neuronx-(cc|distributed)|(torch|jax)-neuronx"
_COMMUNICATES = {
    "torch": _NCCL,
    "jax": rf"{_NCCL}|{_LIBTPU}|{_NEURON}|jax-(cuda|rocm)\d*-(plugin|pjrt)",
    "xla": _LIBTPU,
    "neuron": _NEURON,
}
# These shape the numbers or the collectives even when another package imports them.
_BENEATH = (
    r"numpy|ml-dtypes|triton|transformers|tokenizers|datasets|accelerate|deepspeed|peft|flash-attn|xformers"
    r"|transformer-engine.*|megatron-core|(pytorch-)?lightning|flax|optax|orbax-checkpoint"
    r"|nvidia-(cudnn|cublas)-cu\d+"
)
# These show or record a run, and take no part in it.
_TOOLS = (
    r"pip|setuptools|wheel|packaging|typing-extensions|tqdm|rich|colorama|termcolor|tabulate|loguru|psutil"
    r"|wandb|tensorboardx?|mlflow|matplotlib|seaborn|ipython|ipdb|debugpy|pytest"
)
# Written by a build, or kept out of version control so that each host can have its own.
_OF_THE_HOST = r"(.*\.)?(_+version_*|local_(settings|config|paths)|(settings|config)_local|credentials)"
_NOT_INSTALLED = "not installed"
_SAME_CODE = advice("put the same code on every host", "module-differs")
_SAME_PACKAGES = advice("install the same versions on every host", "package-differs")


def read_libraries(packages: Mapping[str, str], runtime: str) -> dict[str, str]:
    """Those through which the ranks of `runtime` talk."""
    pattern = _COMMUNICATES.get(runtime, "")
    return {name: version for name, version in packages.items() if re.fullmatch(pattern, name)}


def read_bystanders(packages: Mapping[str, str], compared: Collection[str]) -> dict[str, str]:
    """Those worth a warning, though the job does not name them."""
    pattern = "|".join((_BENEATH, *_COMMUNICATES.values()))
    return {n: v for n, v in packages.items() if v and n not in compared and re.fullmatch(pattern, n)}


def compare_imports(entries: Entries, frameworks: Collection[str]) -> list[Finding]:
    """`frameworks` are compared elsewhere."""
    findings = []
    for name, values in differences(entries):
        if name.replace("_", "-") in frameworks:
            continue
        own = {node: value for node, value in values.items() if value.startswith(OWN)}
        installed = {n: v for n, v in values.items() if v and n not in own and v not in MISSING}
        # A host that has a checkout cannot be compared with one that has the release installed.
        severity: Severity = "warning" if re.fullmatch(_OF_THE_HOST, name) else "error"
        findings += disagreement(own, f"the module {name}", "module-differs", severity, _SAME_CODE)
        findings += _compare_installed(name, installed)
        findings += _compare_presence(name, values, bool(installed), _holds_own(name, entries))
    return findings


def compare_libraries(entries: Entries) -> list[Finding]:
    findings = []
    for name, values in differences(entries, _NOT_INSTALLED):
        known = {node: version for node, version in values.items() if version}
        # Where the wheel is absent, the system's own copy may serve.
        findings += _versions(name, known, _by_release(set(known.values()) - {_NOT_INSTALLED}))
    return findings


def compare_bystanders(entries: Entries) -> list[Finding]:
    return [found for name, values in differences(entries) for found in _versions(name, values, "warning")]


def _compare_installed(module: str, values: Mapping[Node, str]) -> list[Finding]:
    names = {value.partition(" ")[0] for value in values.values()}
    if len(names) != 1:  # two builds of one module, such as pillow and pillow-simd
        return _versions(module, values, "warning")
    name = names.pop()
    versions = {node: value.partition(" ")[2] for node, value in values.items()}
    return _versions(
        name, versions, "warning" if re.fullmatch(_TOOLS, name) else _by_release(versions.values())
    )


def _compare_presence(name: str, values: Mapping[Node, str], installed: bool, own: bool) -> list[Finding]:
    lacking = [node for node, value in values.items() if value in MISSING]
    sureness = max((MISSING.index(values[node]) for node in lacking), default=0)
    shown = {node: value or "present" for node, value in values.items()}
    severity: Severity
    if own:
        severity = "error" if sureness else "warning"
        return shortfall(
            shown, lacking, f"the module {name} is missing", "module-differs", severity, _SAME_CODE
        )
    # A logger that only rank 0 imports need not be installed elsewhere.
    is_certain = sureness == len(MISSING) - 1
    if not is_certain and (not installed or re.fullmatch(_TOOLS, name.lower())):
        return []
    severity = "error" if is_certain else "warning"
    return shortfall(
        shown, lacking, f"the package {name} is missing", "package-differs", severity, _SAME_PACKAGES
    )


def _holds_own(name: str, entries: Entries) -> bool:
    """Whether it is one of the job's modules, or a folder of them, on any node."""
    return any(
        value.startswith(OWN) and f"{inner}.".startswith(f"{name}.")
        for of_node in distinct_entries(entries)
        for inner, value in of_node.items()
    )


def _by_release(versions: Collection[str]) -> Severity:
    """Two builds of one release, such as 2.1 and 2.1+cpu, are only suspicious."""
    return "error" if len({version.partition("+")[0] for version in versions}) > 1 else "warning"


def _versions(name: str, values: Mapping[Node, str], severity: Severity) -> list[Finding]:
    return disagreement(values, f"the version of {name}", "package-differs", severity, _SAME_PACKAGES)
