"""Compares the environment variables and compiler flags of the frameworks. No others leave their host."""

import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path

from rankrun_preflight import compiler_flags
from rankrun_preflight.findings import Finding, Severity
from rankrun_preflight.hardware import text_of
from rankrun_preflight.redaction import MASK_PREFIX, Redactor, SettingKind, looks_secret, mask
from rankrun_preflight.symmetry.grouping import Entries, advice, differences, disagreement

_UNSET = "not set"
_FRAMEWORK_VARIABLE = (
    r"(NCCL|RCCL|GLOO|TORCH|PYTORCH|TORCHDYNAMO|TORCHINDUCTOR|XLA|JAX|PJRT|LIBTPU|TPU|MEGASCALE|NEURON|NVTE"
    r"|CUBLAS|CUDNN|FI|UCX|OFI_NCCL|ACCELERATE|FSDP)_\w+"
    r"|CUDA_(LAUNCH_BLOCKING|DEVICE_MAX_CONNECTIONS)|NVIDIA_TF32_OVERRIDE"
)
# A variable with one of these words in its name rightly differs by host.
_PER_HOST_WORD = (
    r"IFNAME|IFACE|INTERFACES?|HCA|GID|NETDEVS?|VISIBLE|DEVICES|CORES|CHIPS|AFFINITY|THREADS|TOPO|BOUNDS"
    r"|DEBUG|LOGS?|LOGGING|VERBOSE|VERBOSITY|VMODULE|TRACE|TRACEBACK|STACKTRACES|DUMP|PROFILER?|METRICS|WARN"
    r"|DIR|PATH|FILE|HOME|ROOT|CACHE|URL|VERSION|ARCH|RANK|IDS?|INDEX|COUNT|PROCESS(ES)?|WORKER|WORLD|NODE|POD"
    r"|NAME|HOST(ID|NAMES?|S)?|ADDR|ADDRESS(ES)?|IP|PORTS?|ENDPOINTS?|COORDINATOR|SERVICE"
)
# For these, it is an error even if one host sets the variable and another does not.
_MUST_MATCH = ("NCCL_ALGO", "NCCL_PROTO")
_SWITCHES = ("JAX_ENABLE_X64", "XLA_USE_BF16", "XLA_DOWNCAST_BF16", "XLA_USE_SPMD")
# For these, only two different values are an error. The default, which depends on the release, may equal the
# value that the other hosts have set.
_MUST_NOT_CONFLICT = (
    "NCCL_NET NCCL_BUFFSIZE NCCL_NTHREADS NCCL_SOCKET_FAMILY NCCL_P2P_NET_CHUNKSIZE NCCL_NVLS_ENABLE "
    "NCCL_COLLNET_ENABLE JAX_DEFAULT_PRNG_IMPL JAX_THREEFRY_PARTITIONABLE JAX_CPU_COLLECTIVES_IMPLEMENTATION "
    "NEURON_LOGICAL_NC_CONFIG"
).split()
_TORCH_DEBUG = "TORCH_DISTRIBUTED_DEBUG"
_PER_HOST_FLAG = (
    r"(^|[-_])(dump|log|logs|logging|logfile|verbose|vmodule|v|minloglevel|stderrthreshold|(also)?logtostderr"
    r"|device_count|threads?|compilation_parallelism|jobs|cache|port|address|interface|(task|worker|slice)_id"
    r"|retry-failed-compilation|hlo_profile)($|[-_])|(dir|directory|path|file|url)$"
)
_WORDS = {"yes": "1", "on": "1", "true": "1", "no": "0", "off": "0", "false": "0"}
_MAX_VALUE = 1024


def read_variables(environ: Mapping[str, str], redactor: Redactor, root: Path = Path("/")) -> dict[str, str]:
    given = {**_nccl_files(environ, root), **environ}
    entries = {
        name: _comparable("variable", name, value, redactor)
        for name, value in given.items()
        if value.strip() and not value.startswith("/") and _is_compared(name)
    }
    # At this level alone torch adds collectives of its own, which the other ranks would not join.
    if environ.get(_TORCH_DEBUG, "").upper() == "DETAIL":
        entries[_TORCH_DEBUG] = "DETAIL"
    return {name: value for name, value in entries.items() if name not in _SWITCHES or value != "0"}


def read_compiler_flags(environ: Mapping[str, str], redactor: Redactor) -> dict[str, str]:
    """The flags' values, by "VARIABLE --flag". A variable that cannot be parsed is listed by name alone."""
    entries = {}
    for variable in compiler_flags.VARIABLES:
        flags = compiler_flags.read_flags(variable, environ)
        if flags.faults and not flags.given:
            entries[variable] = "unreadable"
        for name, value in flags.final().items():
            if not (re.search(_PER_HOST_FLAG, name) or value.startswith("/") or looks_secret(f"-{name}")):
                shown = _comparable("compiler flag", name, value, redactor)
                entries[f"{variable} --{redactor.scrub_value(name)}"] = shown
    return entries


def overwritten(names: Iterable[str], code: str) -> set[str]:
    """The variables that Python or shell `code` assigns and never reads, so their inherited value is lost."""
    assignment = r"""(?m)^[^#\n]*environ\[["']{0}["']\] *=[^=]|^\s*export {0}="""
    return {
        name
        for name in names
        if re.fullmatch(_FRAMEWORK_VARIABLE, name)
        and code.count(name) == 1
        and re.search(assignment.format(name), code)
    }


def compare_variables(entries: Entries) -> list[Finding]:
    fix = advice("give it the same value on every host, also in nccl.conf", "variable-differs")
    findings = []
    for name, values in differences(entries, _UNSET):
        conflict = name in _MUST_NOT_CONFLICT and len(set(values.values()) - {_UNSET}) > 1
        severity: Severity = (
            "error" if conflict or name in (*_MUST_MATCH, *_SWITCHES, _TORCH_DEBUG) else "warning"
        )
        findings += disagreement(values, name, "variable-differs", severity, fix)
    return findings


def compare_compiler_flags(entries: Entries) -> list[Finding]:
    fix = advice(
        "give every host the same flags, so that all compile the same program", "compiler-flag-differs"
    )
    findings = []
    for name, values in differences(entries, _UNSET):
        variable = name.partition(" ")[0]
        known = {node: value for node, value in values.items() if variable not in entries[node]}
        # A secret may rightly differ by host, and a value that is masked on one host only may be the same.
        severity: Severity = "warning" if any(MASK_PREFIX in value for value in known.values()) else "error"
        findings += disagreement(known, name, "compiler-flag-differs", severity, fix)
    return findings


def _is_compared(name: str) -> bool:
    if not re.fullmatch(_FRAMEWORK_VARIABLE, name) or name in compiler_flags.VARIABLES or looks_secret(name):
        return False
    return not any(re.fullmatch(_PER_HOST_WORD, word) for word in name.split("_"))


def _nccl_files(environ: Mapping[str, str], root: Path) -> dict[str, str]:
    """The settings in NCCL's config files. The user's file takes precedence over the system's."""
    own = environ.get("NCCL_CONF_FILE") or os.path.join(environ.get("HOME", "/"), ".nccl.conf")
    settings: dict[str, str] = {}
    for file in filter(os.path.isfile, (own, str(root / "etc/nccl.conf"))):
        for name, value in re.findall(r"(?m)^(NCCL_\w+)=(.*)$", text_of(Path(file))):
            settings.setdefault(name, value)
    return settings


def _comparable(kind: SettingKind, name: str, value: str, redactor: Redactor) -> str:
    """The value with its case, list order and number format normalised, and hashed unless it is harmless."""
    folded = value.strip().lower()
    negation = "^" if folded.startswith("^") else ""
    items = {_normalised_item(item.strip()) for item in folded.removeprefix("^").split(",")}
    spelling = negation + ",".join(sorted(items - {""}))
    # A secret is recognised only as it was written.
    if redactor.shown(kind, name, value).startswith(MASK_PREFIX):
        return mask(spelling)
    return redactor.shown(kind, name, spelling)[:_MAX_VALUE] or '""'


def _normalised_item(item: str) -> str:
    if re.fullmatch(r"[0-9]*\.[0-9]+|[0-9]+\.", item):
        return str(float(item)).removesuffix(".0")
    return compiler_flags.canonical(_WORDS.get(item, item))
