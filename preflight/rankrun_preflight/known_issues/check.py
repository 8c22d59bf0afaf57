"""Checks a job against the catalogue of known issues, and its compiler flags for contradictions."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial

from rankrun_preflight.compiler_flags import LIBTPU, NEURON, XLA, Flags, canonical, is_repeatable
from rankrun_preflight.findings import CheckResult, Finding, Severity
from rankrun_preflight.known_issues.catalogue import Catalogue, Entry, evidence
from rankrun_preflight.known_issues.facts import Facts, Job
from rankrun_preflight.known_issues.other_launchers import missing_from_launch
from rankrun_preflight.redaction import Redactor, mask_random_words

NAME = "known-issues"
_MAX_FACTS = 8
_MAX_LINE_LENGTH = 400


def check_known_issues(job: Job, catalogue: Catalogue) -> CheckResult:
    facts = Facts(job)
    redactor = facts.redactor
    entries = [entry for entry in catalogue.entries if entry.enabled]
    findings = [finding for entry in entries if (finding := _judge(entry, facts))]
    findings += _contradictions(job, facts.flags, redactor)
    findings += missing_from_launch(job, facts)
    shown = (replace(finding, message=_presentable(finding.message, redactor)) for finding in findings)
    return CheckResult.of(NAME, shown, f"{len(entries)} known issues, and the compiler flags")


def _judge(entry: Entry, facts: Facts) -> Finding | None:
    seen = evidence(entry.when, facts)
    if seen is None:
        return None
    proof = None if entry.refuse is None else evidence(entry.refuse, facts)
    seen += proof or []
    lines = [entry.message]
    if shown := list(dict.fromkeys(fact.shown.strip() for fact in seen if fact.shown)):
        more = f" and {len(shown) - _MAX_FACTS} more" if len(shown) > _MAX_FACTS else ""
        lines.append(f"Here: {', '.join(shown[:_MAX_FACTS])}{more}")
    if entry.source:
        lines.append(f"Source: {entry.source}")
    locations = tuple(dict.fromkeys(fact.location for fact in seen if fact.location))
    severity: Severity = "warning" if proof is None else "error"
    return Finding(entry.id, severity, "\n".join(lines), entry.fix, locations=locations)


def _presentable(message: str, redactor: Redactor) -> str:
    lines = redactor.scrub(message).split("\n")
    return "\n".join(
        line if len(line) <= _MAX_LINE_LENGTH else line[:_MAX_LINE_LENGTH] + "..." for line in lines
    )


# Compiler flags that contradict each other, the runtime's environment variables or the hardware.

_MAX_LISTED = 8
_LNC_VARIABLES = ("NEURON_LOGICAL_NC_CONFIG", "NEURON_RT_VIRTUAL_CORE_SIZE")
# inf2 and trn1 have the same NeuronCores, so code for one runs on the other.
_CORE_GENERATIONS = {"inf1": 1, "inf2": 2, "trn1": 2, "trn2": 3, "trn3": 4}


def _contradictions(job: Job, flags: Mapping[str, Flags], redactor: Redactor) -> Iterator[Finding]:
    faults = [
        f"{variable} {mask_random_words(redactor.scrub_value(fault))}"
        for variable, of_variable in flags.items()
        for fault in of_variable.faults
    ]
    # torch-xla appends a flag of its own, after which the text is no longer blank.
    if job.parses_xla_flags_as_given and job.environ.get(XLA, "").isspace():
        faults.append(f"{XLA} contains only spaces, so XLA takes it for a file, and aborts; unset it")
    if faults:
        fix = "write each flag as --name=value, with plain dashes and quotes, and only spaces between flags."
        yield Finding("compiler-flags-malformed", "warning", _listing(faults), fix)
    shown = partial(redactor.shown, "compiler flag")
    conflicts = [line for variable in flags for line in _given_twice(variable, flags[variable], shown)]
    conflicts += _enabled_and_disabled(flags[NEURON])
    if job.device in ("tpu", "cpu"):  # a host with another accelerator never loads libtpu
        conflicts += _across_variables(flags[XLA], flags[LIBTPU], shown)
    if conflicts:
        fix = "give each flag once. The first often comes from a shell profile or the container image."
        yield Finding("compiler-flags-conflict", "warning", _listing(conflicts), fix)
    neuron = flags[NEURON].final()
    yield from _logical_cores(job, neuron.get("logical-nc-config"))
    yield from _target(job, neuron.get("target", ""))


def _given_twice(variable: str, flags: Flags, shown: Callable[[str, str], str]) -> Iterator[str]:
    values: dict[str, dict[str, str]] = {}
    for flag in flags.given:
        if not is_repeatable(*flag):
            values.setdefault(flag.name, {}).setdefault(canonical(flag.value), flag.value)
    final = flags.final()
    for name, spellings in values.items():
        if len(spellings) > 1:
            given = (shown(name, value) or '""' for value in spellings.values())
            line = f"{variable} sets --{name} to {' and to '.join(given)}"
            # The other compilers are closed source, and AWS documents the order for the cast options only.
            order_is_known = variable == XLA or name.startswith("auto-cast")
            yield f"{line}; the last one counts ({shown(name, final[name])})" if order_is_known else line


def _enabled_and_disabled(flags: Flags) -> Iterator[str]:
    final = flags.final()
    for name, value in final.items():
        opposite = "disable-" + name.removeprefix("enable-")
        if name.startswith("enable-") and value == final.get(opposite) == "true":
            yield f"{NEURON} has both --{name} and --{opposite}"


def _across_variables(xla: Flags, libtpu: Flags, shown: Callable[[str, str], str]) -> Iterator[str]:
    of_xla = xla.final()
    for name, value in libtpu.final().items():
        if name in of_xla and canonical(of_xla[name]) != canonical(value) and not is_repeatable(name, value):
            first, second = shown(name, of_xla[name]), shown(name, value)
            yield f"--{name} is {first} in {XLA} but {second} in {LIBTPU}; both reach libtpu"


def _logical_cores(job: Job, compiled_for: str | None) -> Iterator[Finding]:
    sizes = {name: job.environ.get(name, "").strip() for name in _LNC_VARIABLES}
    sizes[f"--logical-nc-config in {NEURON}"] = compiled_for or ""
    given = {place: canonical(size) for place, size in sizes.items() if size}
    if len(set(given.values())) > 1:
        lines = [f"{place} is {size}" for place, size in given.items()]
        message = "\n".join(["the settings for the size of a logical NeuronCore disagree", *lines])
        fix = "give them the same value: the runtime supports only code that was compiled for its own size."
        yield Finding("neuron-lnc-mismatch", "warning", message, fix)


def _target(job: Job, target: str) -> Iterator[Finding]:
    wanted, present = _core_generation(target), _core_generation(job.family)
    if wanted and present and wanted != present:
        message = f"{NEURON} compiles for {target}, but this host is {job.family}, whose NeuronCores differ"
        fix = "remove --target, unless this job only compiles for another host."
        yield Finding("neuron-target-mismatch", "warning", message, fix)


def _core_generation(family: str) -> int | None:
    match = re.match(r"(inf|trn)[0-9]+", family.lower())
    return _CORE_GENERATIONS.get(match[0]) if match else None


def _listing(lines: list[str]) -> str:
    more = [f"and {len(lines) - _MAX_LISTED} more"] if len(lines) > _MAX_LISTED else []
    return "\n".join(lines[:_MAX_LISTED] + more)
