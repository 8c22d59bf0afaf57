"""An agent's part in the symmetry check."""

import asyncio
import concurrent.futures
import hashlib
import json
import shutil
import subprocess
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TypeVar

from rankrun.checks.node_facts import NodeFacts
from rankrun.core.interpreter import argv_for
from rankrun.core.plan import Plan
from rankrun.protocol import symmetry_messages as m
from rankrun_preflight.guard import Guard
from rankrun_preflight.hardware.kernel import text_of
from rankrun_preflight.hardware.limits import read_limits
from rankrun_preflight.redaction import Redactor
from rankrun_preflight.symmetry import environment, files, machine, modules
from rankrun_preflight.symmetry.directories import FolderFacts, Markers

# Reads what one host is compared on, topic by topic. Any of it may block on a disk.


def topic_readers(
    plan: Plan, node_facts: NodeFacts, redactor: Redactor, seconds: float
) -> dict[str, Callable[[], dict[str, str]]]:
    script, setting = node_facts.script, node_facts.setting
    libraries = {} if setting.wants_cpu else modules.read_libraries(script.packages, setting.runtime)
    imported = [name.replace("_", "-") for name in script.imports]
    return {
        "imports": lambda: _trace_imports(plan, node_facts, seconds),
        "files": lambda: files.read_files(redactor.arguments),
        "libraries": lambda: libraries,
        "packages": lambda: modules.read_bystanders(script.packages, {*libraries, *imported}),
        "compiler flags": lambda: environment.read_compiler_flags(
            _lasting_environment(plan, node_facts), redactor
        ),
        "variables": lambda: environment.read_variables(_lasting_environment(plan, node_facts), redactor),
        "hardware": lambda: _read_hardware(plan, node_facts),
    }


def _trace_imports(plan: Plan, node_facts: NodeFacts, seconds: float) -> dict[str, str]:
    command, script = plan.command, node_facts.script
    if not script.files or not (script.imports or command.kind == "module"):
        return {}
    argv = argv_for(
        command.python,
        "rankrun.checks.symmetry.imports_main",
        command.kind,
        command.target or "",
        script.files[0],
    )
    child = subprocess.run(
        argv, env=plan.environment, stdin=subprocess.DEVNULL, capture_output=True, timeout=seconds
    )
    if child.returncode:
        raise RuntimeError(f"{command.python} could not follow them")
    return {str(name): str(value) for name, value in json.loads(child.stdout.splitlines()[-1]).items()}


def _lasting_environment(plan: Plan, node_facts: NodeFacts) -> dict[str, str]:
    """Without the variables that the job replaces as it starts."""
    paths, command = node_facts.script.files, plan.command
    if command.kind == "program" and node_facts.script.digest:  # a shell wrapper
        paths = (shutil.which(command.target or "", path=plan.environment.get("PATH")) or "",)
    lost = environment.overwritten(plan.environment, "\n".join(text_of(Path(path)) for path in paths))
    return {name: value for name, value in plan.environment.items() if name not in lost}


def _read_hardware(plan: Plan, node_facts: NodeFacts) -> dict[str, str]:
    setting = node_facts.setting
    entries = machine.describe_limits(read_limits())
    if not setting.wants_cpu:
        entries |= machine.read_devices(setting.inventory, setting.drives_many)
        entries |= machine.read_infiniband(plan.environment)
    return entries


_T = TypeVar("_T")
_READ_SECONDS, _CACHE_SECONDS, _REMOVE_SECONDS = 15, 3, 2


class Describer:
    """It holds the topics that it has read, and the markers that it has written, between requests."""

    def __init__(self, plan: Plan, redactor: Redactor) -> None:
        self._plan, self._redactor = plan, redactor
        self._topics: dict[str, dict[str, str]] = {}
        self._markers: Markers | None = None
        self._sweeper: asyncio.Task[None] | None = None

    async def answer(
        self, request: m.ComparisonRequest, node_facts: NodeFacts, node_rank: int
    ) -> m.ComparisonReply:
        match request:
            case m.Describe():
                return await self._describe(node_facts)
            case m.Elaborate(topics):
                return m.Elaboration({name: self._topics[name] for name in topics if name in self._topics})
            case m.ReadClock():
                return m.ClockRead(time.time())
            case m.WriteMarkers(token):
                await self._sweep()
                return await self._write(Markers(token, node_rank))
            case m.SeekMarkers(peers):
                return await self._seek(peers)
            case m.RemoveMarkers():
                await self._sweep()
                return m.MarkersRemoved()

    async def _describe(self, node_facts: NodeFacts) -> m.Description:
        def prepare() -> dict[str, Callable[[], dict[str, str]]]:
            # a job of one node never needs these

            return topic_readers(self._plan, node_facts, self._redactor, _READ_SECONDS)

        scrub = self._redactor.scrub
        if isinstance(readers := await _attempt(prepare), str):
            return m.Description({}, {"settings": scrub(readers)})
        results = dict(zip(readers, await asyncio.gather(*map(_attempt, readers.values())), strict=True))
        self._topics = {name: result for name, result in results.items() if not isinstance(result, str)}
        return m.Description(
            {name: _digest(entries) for name, entries in self._topics.items()},
            {name: scrub(result) for name, result in results.items() if isinstance(result, str)},
        )

    async def _write(self, markers: Markers) -> m.MarkersWritten:
        async def write(folder: str) -> FolderFacts:
            result = await _attempt(partial(markers.write, folder))
            facts = FolderFacts(folder, "unknown", result) if isinstance(result, str) else result
            return replace(facts, path=scrub(facts.path), reason=scrub(facts.reason))

        scrub = self._redactor.scrub
        shared, output = self._plan.preflight.shared_dirs, self._plan.preflight.output_dirs
        if shared or output:
            self._markers, self._sweeper = markers, asyncio.create_task(_remove_when_cancelled(markers))
            await asyncio.sleep(0)  # a task that is cancelled before it starts cleans nothing up
        written = tuple(await asyncio.gather(*map(write, (*shared, *output))))
        return m.MarkersWritten(written[: len(shared)], written[len(shared) :])

    async def _seek(self, peers: Sequence[Sequence[int]]) -> m.MarkersSeen:
        if (markers := self._markers) is None:
            return m.MarkersSeen(())
        pairs = zip(self._plan.preflight.shared_dirs, peers, strict=False)
        results = await asyncio.gather(*(_attempt(partial(markers.seek, *p, _CACHE_SECONDS)) for p in pairs))
        return m.MarkersSeen(tuple(None if isinstance(result, str) else result for result in results))

    async def _sweep(self) -> None:
        if sweeper := self._sweeper:
            self._markers = self._sweeper = None
            sweeper.cancel()
            await asyncio.wait([sweeper])


async def _remove_when_cancelled(markers: Markers) -> None:
    """The loop cancels every task as it closes, so this runs however the job ends."""
    try:
        await asyncio.Event().wait()
    finally:
        remover = threading.Thread(target=markers.remove, daemon=True)
        remover.start()
        remover.join(_REMOVE_SECONDS)


async def _attempt(work: Callable[[], _T]) -> _T | str:
    """The reason instead, if it breaks or hangs. Only a daemon thread can be left behind on a dead mount."""
    outcome: concurrent.futures.Future[_T] = concurrent.futures.Future()
    outcome.set_running_or_notify_cancel()

    def run() -> None:
        try:
            outcome.set_result(work())
        except Exception as error:
            outcome.set_exception(error)

    with Guard("the check") as guard:
        try:
            threading.Thread(target=run, daemon=True).start()
            return await asyncio.wait_for(asyncio.wrap_future(outcome), _READ_SECONDS)
        except asyncio.TimeoutError:
            return f"no answer within {_READ_SECONDS} s"
    return guard.note


def _digest(entries: dict[str, str]) -> str:
    return hashlib.sha256(json.dumps(entries, sort_keys=True).encode()).hexdigest()[:16]
