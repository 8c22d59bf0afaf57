"""Compares the job's own modules, the packages that it imports, and the libraries that those depend on."""

import re
from collections.abc import Collection, Mapping

from rankrun_preflight.findings import Finding, Severity
from rankrun_preflight.ranksets import Node
from rankrun_preflight.script import MISSING, OWN_PREFIX
from rankrun_preflight.symmetry.grouping import (
    Entries,
    advice,
    differences,
    disagreement,
    distinct_entries,
    finding_against,
)

# These affect the numerics or the collectives, even if only another package imports them.
_INDIRECT_PACKAGES = (
    r"numpy|ml-dtypes|triton|transformers|tokenizers|datasets|accelerate|deepspeed|peft|flash-attn|xformers"
    r"|transformer-engine.*|megatron-core|(pytorch-)?lightning|flax|optax|orbax-checkpoint"
    r"|nvidia-(cudnn|cublas)-cu\d+"
)
# These only display or record a run, so a difference in them is a warning at most.
_TOOLS = (
    r"pip|setuptools|wheel|packaging|typing-extensions|tqdm|rich|colorama|termcolor|tabulate|loguru|psutil"
    r"|wandb|tensorboardx?|mlflow|matplotlib|seaborn|ipython|ipdb|debugpy|pytest"
)
# These modules are written by a build, or kept out of version control so that each host can have its own.
_PER_HOST_MODULE = r"(.*\.)?(_+version_*|local_(settings|config|paths)|(settings|config)_local|credentials)"
_NOT_INSTALLED = "not installed"
_SAME_CODE = advice("put the same code on every host", "module-differs")
_SAME_PACKAGES = advice("install the same versions on every host", "package-differs")


def read_libraries(packages: Mapping[str, str], pattern: str) -> dict[str, str]:
    """The versions of the job's communication libraries, such as NCCL, whose names `pattern` matches."""
    return {name: version for name, version in packages.items() if re.fullmatch(pattern, name)}


def read_indirect_packages(
    packages: Mapping[str, str], compared: Collection[str], libraries: str
) -> dict[str, str]:
    """The versions of the packages that deserve a warning although the job does not import them itself.

    `libraries` is a regular expression for the communication libraries of all frameworks, which count too.
    """
    pattern = f"{_INDIRECT_PACKAGES}|{libraries}"
    return {n: v for n, v in packages.items() if v and n not in compared and re.fullmatch(pattern, n)}


def compare_imports(entries: Entries, frameworks: Collection[str]) -> list[Finding]:
    """Compares the results of `trace_imports`, apart from the `frameworks`, which are compared elsewhere."""
    findings = []
    for name, values in differences(entries):
        if name.replace("_", "-") in frameworks:
            continue
        own = {node: value for node, value in values.items() if value.startswith(OWN_PREFIX)}
        installed = {n: v for n, v in values.items() if v and n not in own and v not in MISSING}
        # A host that has a checkout cannot be compared with one that has the release installed.
        severity: Severity = "warning" if re.fullmatch(_PER_HOST_MODULE, name) else "error"
        findings += disagreement(own, f"the module {name}", "module-differs", severity, _SAME_CODE)
        findings += _compare_installed(name, installed)
        findings += _compare_presence(name, values, bool(installed), _holds_own(name, entries))
    return findings


def compare_libraries(entries: Entries) -> list[Finding]:
    findings = []
    for name, values in differences(entries, _NOT_INSTALLED):
        known = {node: version for node, version in values.items() if version}
        # Where the wheel is absent, the system's own copy may be used.
        findings += _version_findings(name, known, _severity_of(set(known.values()) - {_NOT_INSTALLED}))
    return findings


def compare_indirect_packages(entries: Entries) -> list[Finding]:
    return [
        found for name, values in differences(entries) for found in _version_findings(name, values, "warning")
    ]


def _compare_installed(module: str, values: Mapping[Node, str]) -> list[Finding]:
    names = {value.partition(" ")[0] for value in values.values()}
    if len(names) != 1:  # two builds of one module, such as pillow and pillow-simd
        return _version_findings(module, values, "warning")
    name = names.pop()
    versions = {node: value.partition(" ")[2] for node, value in values.items()}
    return _version_findings(
        name, versions, "warning" if re.fullmatch(_TOOLS, name) else _severity_of(versions.values())
    )


def _compare_presence(name: str, values: Mapping[Node, str], installed: bool, own: bool) -> list[Finding]:
    lacking = [node for node, value in values.items() if value in MISSING]
    certainty = max((MISSING.index(values[node]) for node in lacking), default=0)
    shown = {node: value or "present" for node, value in values.items()}
    severity: Severity
    if own:
        severity = "error" if certainty else "warning"
        return finding_against(
            shown, lacking, f"the module {name} is missing", "module-differs", severity, _SAME_CODE
        )
    # A logger that only rank 0 imports need not be installed elsewhere.
    is_certain = certainty == len(MISSING) - 1
    if not is_certain and (not installed or re.fullmatch(_TOOLS, name.lower())):
        return []
    severity = "error" if is_certain else "warning"
    return finding_against(
        shown, lacking, f"the package {name} is missing", "package-differs", severity, _SAME_PACKAGES
    )


def _holds_own(name: str, entries: Entries) -> bool:
    """Whether it is one of the job's modules, or a directory of them, on any node."""
    return any(
        value.startswith(OWN_PREFIX) and f"{inner}.".startswith(f"{name}.")
        for of_node in distinct_entries(entries)
        for inner, value in of_node.items()
    )


def _severity_of(versions: Collection[str]) -> Severity:
    """Different releases are an error. Two builds of one release, such as 2.1 and 2.1+cpu, are a warning."""
    return "error" if len({version.partition("+")[0] for version in versions}) > 1 else "warning"


def _version_findings(name: str, values: Mapping[Node, str], severity: Severity) -> list[Finding]:
    return disagreement(values, f"the version of {name}", "package-differs", severity, _SAME_PACKAGES)
