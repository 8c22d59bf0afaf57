"""Compares the script's arguments, knowing that some rightly differ by host."""

import itertools
import re
from collections.abc import Mapping, Sequence

from rankrun_preflight.findings import Finding, Severity, errors_first
from rankrun_preflight.ranksets import Node
from rankrun_preflight.redaction import MASK, MASK_PREFIX, Redactor
from rankrun_preflight.script.arguments import grouped
from rankrun_preflight.symmetry.grouping import advice, disagreement

_ABSENT, _SWITCH = "not given", "given"
_MAX_FINDINGS = 4
_FIX = advice("start every node with the same arguments", "arguments-differ")
_PER_HOST_NAME = re.compile(
    r"(^|[-_.])((node|machine|host|process|worker|group|local|global)[-_]?(rank|id|idx|index|name)?|rank"
    r"|addr|address|ip|url|port|gpus?|gpu[-_]ids|devices?|workers|nproc"
    r"|(run|job|exp|experiment)[-_]?(name|id)|dir|folder|logdir|log[-_]?(file|level)|verbose|quiet|progress|pid|save[-_]\w+"
    r"|seed|offset|shard([-_]?(id|index))?|master|main|chief|leader|report[-_]to|wandb|tensorboard"
    r"|role|part|(job|task|node|worker)[-_]?type|task[-_]?(id|index)|server|client|learner|actor)$",
    re.IGNORECASE,
)
_NEVER_ALIKE = re.compile(r"(^|[-_.])(ifname|iface|interface)$", re.IGNORECASE)
# Ranks that disagree on these read different weights or settings, wherever the files lie.
_MUST_MATCH_NAME = re.compile(r"^(?!-*save).*(model|config|lora|checkpoint|resume)", re.IGNORECASE)
# Paths and time stamps.
_LOCAL_VALUE = re.compile(r"/|([0-9]{2}[-_:T ]?){5}")
_TEMPORARY = re.compile(r"(^|/)tmp[\w.-]{4}")


def compare_arguments(arguments: Mapping[Node, Sequence[str]]) -> list[Finding]:
    named = {node: _by_name(words) for node, words in arguments.items()}
    findings = []
    for name in dict.fromkeys(name for of_node in named.values() for name in of_node):
        values = {node: of_node.get(name, _ABSENT) for node, of_node in named.items()}
        if severity := _grade(name, values):
            forms = {value: _shown(name, value) for value in set(values.values())}
            shown = {node: forms[value] for node, value in values.items()}
            findings += disagreement(shown, f"the script's {name}", "arguments-differ", severity, _FIX)
    return list(errors_first(findings)[:_MAX_FINDINGS])


def _by_name(words: Sequence[str]) -> dict[str, str]:
    """Values by option, so that the order of options and the use of "=" make no difference."""
    values: dict[str, list[str]] = {}
    positions = itertools.count(1)
    for name, given in grouped(words):
        values.setdefault(name or f"argument {next(positions)}", []).extend(given)
    return {
        name: " ".join(value.rstrip("/") or value for value in of_name) if of_name else _SWITCH
        for name, of_name in values.items()
    }


def _shown(name: str, value: str) -> str:
    """Each host has masked the secrets that it knows of."""
    is_final = value in (_ABSENT, _SWITCH) or re.fullmatch(MASK, value)
    return value if is_final else Redactor({}).shown("argument", name, value)


def _grade(name: str, values: Mapping[Node, str]) -> Severity | None:
    if len(set(values.values())) == 1 or _NEVER_ALIKE.search(name):
        return None
    per_host_name = bool(_PER_HOST_NAME.search(name))
    if follows_the_node(values):
        return None if per_host_name and "rank" in name.lower() and "lora" not in name.lower() else "warning"
    # A secret may rightly differ by host, and a value that is masked on one host only may be the same.
    if any(MASK_PREFIX in value for value in values.values()):
        return "warning"
    files = {value.rpartition("/")[2] for value in values.values() if not _TEMPORARY.search(value)}
    if _MUST_MATCH_NAME.search(name) and len(files) > 1:
        return "error"
    if per_host_name or all(_LOCAL_VALUE.search(value) for value in values.values()):
        return "warning"
    return "error"


def follows_the_node(values: Mapping[Node, str]) -> bool:
    """Whether the values are one pattern, filled in with each node's own rank or host name."""
    first_node, first_value = next(iter(values.items()))
    for identity in (lambda node: str(node.node_rank), lambda node: node.host):
        own = re.escape(identity(first_node))
        for match in re.finditer(rf"(?<![0-9.]){own}(?![0-9]|\.[0-9])", first_value):
            before, after = first_value[: match.start()], first_value[match.end() :]
            if all(value == before + identity(node) + after for node, value in values.items()):
                return True
    return False
