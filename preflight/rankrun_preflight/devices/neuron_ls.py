"""The devices that `neuron-ls` lists. It claims no core."""

import json
import os
import shutil
import signal
import subprocess
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

TOOL_FOLDER = "opt/aws/neuron/bin"
DEADLINE = 10.0
MOST_CORES = 64  # on one device; more is garbage


@dataclass(frozen=True)
class NeuronDevice:
    """Whatever was not reported is None or empty. `cores` are logical ones of `core_size`."""

    index: int
    cores: int | None = None
    core_size: int | None = None
    core_ids: tuple[int, ...] = ()
    memory_bytes: int | None = None
    processes: tuple[tuple[int, str], ...] = ()  # pid and command
    instance_type: str = ""


class NeuronLsError(Exception):
    """`declined` means that the tool ran and failed, as it does on any host without the driver."""

    def __init__(self, message: str, declined: bool = False) -> None:
        super().__init__(message)
        self.declined = declined


def list_devices(environ: Mapping[str, str], root: Path) -> list[NeuronDevice]:
    """Empty if the tool is not installed."""
    folders = [*filter(None, environ.get("PATH", "").split(os.pathsep)), str(root / TOOL_FOLDER)]
    tool = shutil.which("neuron-ls", path=os.pathsep.join(folders))
    return _parse(_run(tool, environ)) if tool else []


def _parse(output: str) -> list[NeuronDevice]:
    try:
        rows = json.loads(output)
    except (ValueError, RecursionError):
        raise NeuronLsError("neuron-ls did not print JSON") from None
    if not isinstance(rows, list) or not all(isinstance(row, dict) for row in rows):
        raise NeuronLsError("neuron-ls did not print a list of devices")
    return sorted((_device(row, place) for place, row in enumerate(rows)), key=lambda device: device.index)


def _run(tool: str, environ: Mapping[str, str]) -> str:
    try:
        process = subprocess.Popen(
            [tool, "--json-output"],
            env=dict(environ),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
    except OSError as error:
        raise NeuronLsError(f"neuron-ls cannot be run: {error.strerror}", declined=True) from error
    try:
        output, _ = process.communicate(timeout=DEADLINE)
    except subprocess.TimeoutExpired:
        raise NeuronLsError(f"neuron-ls did not answer within {DEADLINE:.0f} s") from None
    finally:
        if process.returncode is None:
            # A process that is stuck in the driver outlives even SIGKILL, so the wait is short.
            with suppress(OSError, subprocess.TimeoutExpired):
                os.killpg(process.pid, signal.SIGKILL)
                process.communicate(timeout=1)
    if process.returncode:
        raise NeuronLsError(f"neuron-ls exited with code {process.returncode}", declined=True)
    return output.decode(errors="replace")


def _device(row: dict[str, object], place: int) -> NeuronDevice:
    index = _number(row.get("neuron_device"))
    ids = tuple(core for core in map(_number, _list(row.get("neuroncore_ids"))) if core is not None)
    cores = _number(row.get("nc_count")) or len(ids)
    size = _number(row.get("logical_neuroncore_config"))
    processes = (entry for entry in _list(row.get("neuron_processes")) if isinstance(entry, dict))
    return NeuronDevice(
        place if index is None else index,
        cores if 0 < cores <= MOST_CORES else None,
        size if size in (1, 2) else None,
        ids,
        _number(row.get("memory_size")) or None,
        tuple(
            (pid, _text(entry.get("command"))) for entry in processes if (pid := _number(entry.get("pid")))
        ),
        _text(row.get("instance_type")),
    )


def _number(value: object) -> int | None:
    return value if type(value) is int and 0 <= value < 1 << 63 else None


def _list(value: object) -> list[object]:
    return value if isinstance(value, list) else []


def _text(value: object) -> str:
    return value if isinstance(value, str) else ""
