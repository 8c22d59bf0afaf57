"""The scan as a check: made on node 0, and remembered while the source is unchanged."""

import asyncio
import contextlib
import json
import os
from collections.abc import Collection, Sequence
from dataclasses import asdict, dataclass, replace

from rankrun import __version__
from rankrun.checks.inspection import answer_of
from rankrun.checks.node_facts import NodeFacts
from rankrun.core.codec import decode
from rankrun.core.files import keyed_path, write_keyed
from rankrun.core.interpreter import argv_for
from rankrun.core.plan import Plan
from rankrun.runtimes.environment import NodePosition
from rankrun_preflight.findings import CheckResult, Finding
from rankrun_preflight.redaction import Redactor
from rankrun_preflight.scan.baseline import without_accepted
from rankrun_preflight.userfiles import UnreadableFileError, stamp

_SECONDS = 20
_FINDINGS_SHOWN = 3
_FOLDER = "scans"


@dataclass(frozen=True)
class _Remembered:
    """`stamps` are of each file that was read, taken before it was."""

    findings: tuple[Finding, ...]
    stamps: dict[str, str]


async def check_source(
    plan: Plan, node_facts: NodeFacts, place: NodePosition, redactor: Redactor
) -> CheckResult:
    if reason := _why_not(plan, node_facts, place):
        return CheckResult.unchecked("scan", reason)
    script, size, setting = node_facts.script.files[0], place.run.world_size, node_facts.setting
    if plan.virtual_local_rank:
        per_host = 1
    else:
        per_host = setting.nproc if setting.nproc * setting.nnodes == size else 0
    try:
        findings = await _scan(plan, script, str(size), str(per_host), *plan.preflight.scan_knowledge)
        # A baseline cannot vouch for what was not read.
        unread = [finding for finding in findings if finding.code == "source-unreadable"]
        found = tuple(finding for finding in findings if finding not in unread)
        if baseline := plan.preflight.scan_baseline:
            found = without_accepted(found, baseline)
    except asyncio.TimeoutError:
        return CheckResult.unchecked("scan", f"it took more than {_SECONDS} s; try rankrun scan")
    except (UnreadableFileError, ChildProcessError) as error:
        return CheckResult.unchecked("scan", str(error))
    scrubbed = [replace(finding, message=redactor.scrub(finding.message)) for finding in found]
    gaps = {os.path.abspath(f.locations[0].file): redactor.scrub(f.message) for f in unread}
    if reason := gaps.get(os.path.abspath(script), ""):
        return CheckResult.unchecked("scan", reason)
    return _for_a_launch(scrubbed, list(gaps.values()), plan.preflight.skip)


def _why_not(plan: Plan, node_facts: NodeFacts, place: NodePosition) -> str:
    if plan.command.source or not node_facts.script.files:
        return "there is no Python script"
    if node_facts.setting.runtime == "none":
        return "no framework found"
    if place.run.world_size == 1:
        return "there is only one rank"
    return "the nodes have different roles" if place.role_size != place.run.world_size else ""


async def _scan(plan: Plan, *arguments: str) -> tuple[Finding, ...]:
    """`arguments` are those of `scan_main`."""
    argv = argv_for(plan.command.python, "rankrun.checks.scan_main", *arguments)
    key = json.dumps([__version__, os.getcwd(), argv, plan.environment.get("PYTHONPATH")])
    if not (result := await asyncio.to_thread(_recall, key)):
        answer = await asyncio.wait_for(answer_of("the scan", argv, plan.environment), _SECONDS)
        result = decode(_Remembered, answer)
        await asyncio.to_thread(_remember, key, result)
    return result.findings


def _for_a_launch(found: Sequence[Finding], gaps: Sequence[str], skip: Collection[str]) -> CheckResult:
    """`gaps` tell of modules that were not read. The job may never import them, so they are no findings."""
    notes = list(gaps[:1])
    if len(gaps) > 1:
        notes.append(f"{len(gaps)} files in all were not scanned")
    if gaps and not found:
        return CheckResult.unchecked("scan", "; ".join(notes))
    # The coordinator takes these out, and says that it has.
    silenced = [finding for finding in found if finding.code in skip]
    wanted = [finding for finding in found if finding.code not in skip]
    if (more := len(wanted) - _FINDINGS_SHOWN) > 0:
        notes.append(f"rankrun scan shows {more} more")
    return CheckResult.of("scan", [*wanted[:_FINDINGS_SHOWN], *silenced], "; ".join(notes))


def _recall(key: str) -> _Remembered | None:
    with contextlib.suppress(OSError, ValueError), open(keyed_path(os.environ, _FOLDER, key), "rb") as file:
        result = decode(_Remembered, json.load(file))
        if all(stamp(path) == then for path, then in result.stamps.items()):
            return result
    return None


def _remember(key: str, result: _Remembered) -> None:
    with contextlib.suppress(OSError, ValueError):
        write_keyed(keyed_path(os.environ, _FOLDER, key), json.dumps(asdict(result)))
