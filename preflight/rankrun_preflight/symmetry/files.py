"""Compares the files that the script's arguments name, such as configs, checkpoints and datasets."""

import hashlib
import os
import re
import stat
from collections.abc import Iterator, Mapping, Sequence

from rankrun_preflight.findings import Finding, Severity
from rankrun_preflight.ranksets import RANK_NAME_PREFIXES, RANK_NAME_SUFFIXES, Node
from rankrun_preflight.redaction import MASK_PREFIX
from rankrun_preflight.script import text_digest
from rankrun_preflight.symmetry.grouping import (
    Entries,
    advice,
    differences,
    disagreement,
    finding_against,
    follows_the_node,
)

_MISSING, _DIRECTORY, _UNKNOWN = "missing", "a directory", ""
_MAX_WORDS, _MAX_FILES = 512, 32
_WHOLE_BYTES, _SAMPLES, _SAMPLE_BYTES = 1 << 20, 4, 16 << 10
# These patterns are matched against each word in the name of an option or of a file.
_WRITTEN_OR_LOCAL = (
    r"o|out(put)?s?(dir|file|path)?|log(s|ging|dir|file)?|save|results?|report|metrics|stats|status|history|dump"
    r"|export|dest|cache|te?mp|scratch|profile|trace|pid|lock|tensorboard|wandb|rdzv|rendezvous|sock(et)?"
    r"|hosts?(file)?|topo|cert|pem|credentials?|secrets?"
)
_CONFIG = r"config(s|uration)?|cfg|conf|settings|h?params|recipe|gin|deepspeed|flagfile"
_CHECKPOINT = r"checkpoints?|ckpt|resume|restore|load|init|weights|snapshot|pth?|safetensors"
_DATA = r"data(set)?s?|train|val(id|idation)?|eval|test|input|manifest|corpus|index|shards?|part"
_INPUT_DIRECTORY = r"data(set)?s?|input|corpus|model|tokenizer|config"
_CONFIG_SUFFIXES = (".yaml", ".yml", ".toml", ".ini", ".cfg", ".conf", ".gin", ".jsonnet", ".py")
# A config that is written for each host, like Accelerate's, differs in these settings.
_PER_HOST_SETTING = (
    rf"\b(({RANK_NAME_PREFIXES})_({RANK_NAME_SUFFIXES})|host_?name|local_(ip|addr)|gpu_ids"
    r"""|\w*ifname)["']? *[:=] *("[^"\n]*"|[^,}\s]*)"""
).encode()
_FIX = advice("put the same file on every host", "file-differs")


def named_paths(arguments: Sequence[str]) -> dict[str, str]:
    """The arguments that may be input paths, by "OPTION BASENAME", since directories may differ by host."""
    paths = {}
    for option, path in _values(arguments):
        name = os.path.basename(path.rstrip("/"))
        if name and MASK_PREFIX not in path and "\0" not in path and not _is_output_or_local(option, name):
            paths[f"{option} {name}"] = path
    return dict(sorted(paths.items())[:_MAX_WORDS])


def read_files(arguments: Sequence[str]) -> dict[str, str]:
    """Fingerprints the named files. `arguments` are redacted, so a secret's file is never opened."""
    found: dict[str, str] = {}
    # Configs come first, so that a long list of shards cannot crowd them out.
    for key, path in sorted(named_paths(arguments).items(), key=lambda item: not _is_config(item[0])):
        try:
            found[key] = _fingerprint(os.path.expanduser(path), _is_config(key), len(found) < _MAX_FILES)
        except (FileNotFoundError, NotADirectoryError):
            continue
        except (OSError, ValueError):
            found[key] = _UNKNOWN
    return found


def compare_files(entries: Entries, arguments: Mapping[Node, tuple[str, ...]]) -> list[Finding]:
    named = {words: named_paths(words) for words in set(arguments.values())}
    findings = []
    for key, values in differences(entries, _MISSING):
        paths = {node: path for node in values if (path := named[arguments[node]].get(key)) and values[node]}
        # A path that contains the node's rank or host name is meant to differ.
        if len(paths) > 1 and not follows_the_node(paths):
            first = min(paths, key=lambda node: node.node_rank)
            findings += _judge(key, paths[first], {node: values[node] for node in paths})
    return findings


def _judge(key: str, path: str, values: Mapping[Node, str]) -> list[Finding]:
    option = key.partition(" ")[0]
    subject = f"{path} ({option})" if option else path
    lacking = [node for node, value in values.items() if value == _MISSING]
    present = {node: value for node, value in values.items() if value != _MISSING}
    is_directory = _DIRECTORY in present.values()
    severity: Severity = "error" if _is_config(key) and not is_directory else "warning"
    if is_directory and not _has_word(_INPUT_DIRECTORY, option):
        return []
    if severity == "warning":
        if _has_word(r"shards?|part", key):
            return []
        if _has_word(_CHECKPOINT, key) and [node.node_rank for node in present] == [0]:
            return []  # rank 0 loads it and broadcasts
        if _has_word(_DATA, key) and not lacking and len(set(present.values())) == len(values) > 2:
            return []  # each host has its own shard
    missing = finding_against(values, lacking, f"{subject} is missing", "file-differs", severity, _FIX)
    return missing + disagreement(present, subject, "file-differs", severity, _FIX)


def _values(arguments: Sequence[str]) -> Iterator[tuple[str, str]]:
    option = ""
    for word in arguments:
        if assignment := re.fullmatch(r"([-+]{0,2}[A-Za-z_][\w.-]*)=(.*)", word):
            yield assignment[1], assignment[2]
            option = ""
        elif re.fullmatch(r"--?[A-Za-z]\S*", word):
            option = word
        else:
            yield option, word.removeprefix("@")


def _has_word(pattern: str, text: str) -> bool:
    return any(re.fullmatch(pattern, word) for word in re.findall(r"[a-z]+", text.lower()))


def _is_output_or_local(option: str, name: str) -> bool:
    return _has_word(_WRITTEN_OR_LOCAL, option) or (
        _has_word(_WRITTEN_OR_LOCAL, name) and not _has_word(_CONFIG, option)
    )


def _is_config(key: str) -> bool:
    option, _, name = key.lower().partition(" ")
    if _has_word(_CHECKPOINT, option) and not _has_word(_CONFIG, option):
        return False
    if name.endswith(_CONFIG_SUFFIXES):
        return _has_word(_CONFIG, key) or not _has_word(_DATA, option)
    if name.endswith(".json"):  # JSON files also hold data and state
        return _has_word(_CONFIG, key) or (
            option in ("", "-c") and not _has_word(rf"{_DATA}|{_CHECKPOINT}", name)
        )
    return _has_word(r"config|cfg|flagfile", option) and not _has_word(_CHECKPOINT, name)


def _fingerprint(path: str, is_config: bool, may_read: bool) -> str:
    mode = os.stat(path).st_mode
    if stat.S_ISDIR(mode):
        return _DIRECTORY
    # Reading a pipe would leave nothing for the ranks, and the kernel's files describe the host.
    of_kernel = any(re.match(r"/(proc|sys|dev(?!/shm))/", p) for p in (path, os.path.realpath(path)))
    if not stat.S_ISREG(mode) or of_kernel or not may_read:
        return _UNKNOWN
    with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
        size = os.fstat(file.fileno()).st_size
        if size <= _WHOLE_BYTES:
            text = file.read(_WHOLE_BYTES)
            return f"SHA-256 {text_digest(re.sub(_PER_HOST_SETTING, b'', text) if is_config else text)}"
        digest = hashlib.sha256()
        for sample in range(_SAMPLES):
            file.seek((size - _SAMPLE_BYTES) * sample // (_SAMPLES - 1))
            digest.update(file.read(_SAMPLE_BYTES))
    return f"{size:,} bytes, samples {digest.hexdigest()[:12]}"
