"""The doctor's steps, in order: what each launches, and which are left out when an earlier one fails."""

import asyncio
import json
import platform
import shutil
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from rankrun import runtimes
from rankrun._version import __version__
from rankrun.checks import CHECKS
from rankrun.checks.inspection import inspect_script
from rankrun.core.plan import Command
from rankrun.core.sockets import spare_port
from rankrun.doctor import verdicts
from rankrun.doctor.devices import Layout, Selection, choose_layout, select_devices
from rankrun.doctor.runner import Result, Runner, isolated_environment
from rankrun.doctor.verdicts import Row, Table, left_out
from rankrun.inrank.compat import untested
from rankrun.runtimes.detection import detect
from rankrun_preflight.findings import Location
from rankrun_preflight.guard import Guard, is_debugging
from rankrun_preflight.hardware import (
    CUDA_MASK,
    Inventory,
    counted,
    take_inventory,
    unknown_device_node,
    visible_gpus,
)
from rankrun_preflight.redaction import Redactor

_JOBS = Path(__file__).with_name("jobs")
_MODEL = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "hidden_size": 256,
    "intermediate_size": 768,
    "num_hidden_layers": 6,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "vocab_size": 4096,
    "tie_word_embeddings": False,
}
_BATCH, _SEQ_LEN = "4", "256"


@dataclass(frozen=True)
class Framework:
    """What the doctor can test with one runtime."""

    name: str  # the prefix of its scripts in jobs/
    packages: tuple[str, ...]  # whose versions are compared with the tested releases
    backends: Mapping[str, str]  # the backend that the probe reports on GPUs ("nccl") and on the CPU ("gloo")
    oom_error: str  # a regular expression for the error of a failed allocation
    left_out: Mapping[str, str] = field(default_factory=dict)  # the rows that it cannot fill, and why


_TORCH = Framework(
    "torch", ("torch",), {"nccl": "NCCL", "gloo": "gloo"}, "OutOfMemoryError|DefaultCPUAllocator"
)
_TORCH_XLA = replace(
    _TORCH,
    packages=("torch", "torch-xla"),
    left_out={"torch-xla": "the doctor has no jobs for it, so plain torch ran on the CPU in its place"},
)
NO_FRAMEWORK = Framework(
    "none",
    (),
    {},
    "MemoryError",
    dict.fromkeys(("probe", "warm start", "planted deadlock", "memory estimate"), "it needs torch or JAX"),
)
# By runtime. One that has no row here is tested with plain Python jobs.
FRAMEWORKS = {
    "torch": _TORCH,
    "jax": Framework(
        "jax",
        ("jax",),
        {"nccl": "JAX", "gloo": "JAX"},
        "RESOURCE_EXHAUSTED",
        {"memory estimate": "the step that measures it is written for torch (--runtime torch)"},
    ),
    "xla": _TORCH_XLA,
    "neuron": _TORCH_XLA,
}


class Doctor:
    """Runs the steps. Each returns its rows of the table, and records what later steps need to know."""

    def __init__(self, runner: Runner, environ: Mapping[str, str], runtime: str | None) -> None:
        self._runner, self._environ = runner, isolated_environment(environ, runner.directory)
        self._redactor = Redactor(environ)
        self._runtime = runtime
        self._framework = NO_FRAMEWORK
        self._inventory = Inventory()
        self._layout = Layout()
        self._gpus_selected_and_seen = (0, 0)
        self._jobs_run = False
        self._table = Table()

    def run(self, say: Callable[[str], None]) -> Table:
        """Runs all steps, and reports their progress through `say`."""
        for job in _JOBS.glob("[!_]*.py"):
            shutil.copy(job, self._runner.directory)
        steps: dict[str, tuple[str, Callable[[], Sequence[Row]]]] = {
            "versions": ("reading the versions", self._versions),
            "device check": ("checking the devices", self._devices),
            "healthy job": ("running a healthy job, with the probe and the warm start", self._healthy),
            "planted deadlock": ("running a job that deadlocks", self._deadlock),
            "planted OOM": ("running a job that runs out of memory", self._oom),
            "memory estimate": ("measuring a training step against its memory estimate", self._memory),
        }
        for number, (name, (activity, step)) in enumerate(steps.items(), 1):
            reason = self._reason_to_leave_out(name)
            progress = f"leaving out the {name}" if reason else activity
            say(f"[{number}/{len(steps)}] {progress}")
            with Guard(f"the doctor's {name}") as guard:
                self._table.rows += [left_out(name, reason)] if reason else step()
            if guard.fault:
                self._table.rows.append(verdicts.broken(name, guard.fault))
        self._finish()
        directory = f"{self._runner.directory}/"
        return self._table.for_sharing(lambda text: self._redactor.scrub(text).replace(directory, ""))

    def _reason_to_leave_out(self, name: str) -> str:
        if name in ("versions", "device check", "healthy job"):
            return ""
        if reason := self._framework.left_out.get(name):
            return reason
        if not self._jobs_run:
            return "it needs the healthy job to run"
        if name == "planted deadlock" and self._layout.ranks == 1:
            return f"it needs two ranks; with {CUDA_MASK} set to nothing it runs on the CPU"
        return ""

    def _versions(self) -> list[Row]:
        system, environ = self._table.system, self._environ
        system |= {"rankrun": __version__, "Python": platform.python_version(), "system": platform.platform()}
        self._inventory = inventory = take_inventory(environ)
        python = environ.get("PYTHON_EXEC") or sys.executable
        found = asyncio.run(inspect_script(Command("script", None, (), python), environ))
        if isinstance(found, str):
            return [verdicts.no_interpreter(found)]
        if found.problem:
            return [verdicts.no_interpreter(found.problem.message)]
        self._runtime = self._runtime or detect(found, False, inventory, environ)
        framework = FRAMEWORKS.get(self._runtime, NO_FRAMEWORK)
        installed = {name: found.versions[name] for name in framework.packages if name in found.versions}
        system |= {"Python": found.python, **installed}
        releases = {"python": found.python, **installed}
        self._table.notes += filter(None, (untested(*release) for release in releases.items()))
        has_gpus = inventory.kind == "nvidia" and inventory.count
        uuids = [gpu.uuid for gpu in visible_gpus(environ)] if has_gpus else []
        selection = select_devices(inventory, uuids, self._runtime, environ)
        self._layout = choose_layout(selection, False, 0)
        if framework is NO_FRAMEWORK:
            return [left_out("versions", "no framework was found or chosen, so plain Python jobs run")]
        argv = [python, f"{framework.name}_versions.py"]
        result = self._logged(self._runner.run((argv, {**environ, **selection.variables})))
        if result.exit_code == 0:
            self._framework = framework
            self._record_framework(selection, **result.printed[0])
        return [verdicts.judge_versions(result, framework.packages, installed, len(self._table.notes))]

    def _record_framework(
        self, selection: Selection, versions: Mapping[str, str], supports_gpus: bool, gpus: int
    ) -> None:
        """The arguments after `selection` are the keys that FRAMEWORK_versions.py prints."""
        self._table.system |= {name: version for name, version in versions.items() if version}
        self._layout = choose_layout(selection, supports_gpus, gpus)
        if supports_gpus and selection.gpus is not None:
            self._gpus_selected_and_seen = (len(selection.gpus), gpus)

    def _devices(self) -> list[Row]:
        inventory, system = self._inventory, self._table.system
        if inventory.kind == "nvidia" and inventory.count:
            system["driver"] = _driver_version()
        no_accelerator = f"CPU only, as {CUDA_MASK} hides any GPU" if inventory.masked else "CPU only"
        system["devices"] = inventory.describe() if inventory.count or inventory.unread else no_accelerator
        words = ["--standalone", "--runtime", self._runtime or runtimes.NO_FRAMEWORK]
        words += ["--nproc-per-node", str(inventory.count or 1)]
        words += _skipping([check for check in CHECKS if check != "devices"])
        result = self._logged(self._runner.rankrun("check", (words, self._environ)))
        self._table.notes += verdicts.warnings_of(result)
        unreadable = (inventory.kind == "amd" and not inventory.count) or bool(unknown_device_node(Path("/")))
        return [verdicts.judge_devices(result, unreadable, *self._gpus_selected_and_seen)]

    def _healthy(self) -> list[Row]:
        """Runs the healthy job. If checks refuse it, it runs again without them, to test the rest."""
        # The previous step has already tested the device check, on all devices.
        options = [*_skipping(["devices"]), "--probe-timeout", f"{self._runner.seconds / 2:g}"]
        first = last = self._launch("healthy", options)
        if self._layout.shares_a_gpu and first.exit_code != 0:
            reason = f"two ranks could not share the GPU through NCCL_HOSTID: {verdicts.what_happened(first)}"
            self._layout = self._layout.with_one_rank(reason)
            first = last = self._launch("healthy", options)
        if failed := [name for name, status in first.report.get("checks", {}).items() if status == "fail"]:
            last = self._launch("healthy", [*options, *_skipping(failed)])
        self._jobs_run = last.exit_code == 0
        self._table.notes += verdicts.warnings_of(last)
        ranks, backend = self._layout.ranks, self._backend()
        healthy = verdicts.judge_healthy(last if failed == ["reachability"] else first, ranks, backend)
        if self._framework is NO_FRAMEWORK:
            unfilled = [left_out(name, NO_FRAMEWORK.left_out[name]) for name in ("probe", "warm start")]
            return [*unfilled, healthy]
        probed = first if verdicts.reached_the_probe(first) else last
        if ranks == 1:  # a launch of one rank on an accelerator runs no probe
            probed = self._launch("healthy", options, "check")
        probe = verdicts.judge_probe(probed, backend, ranks)
        return [probe, verdicts.judge_warm_start(last), healthy]

    def _deadlock(self) -> list[Row]:
        # The scan would refuse this job before the watch could detect the deadlock.
        result = self._launch("deadlock", ["--no-preflight"])
        return [verdicts.judge_deadlock(result, self._layout.ranks - 1, self._planted("deadlock"))]

    def _oom(self) -> list[Row]:
        result, error = self._launch("oom", ["--no-preflight"]), self._framework.oom_error
        return [verdicts.judge_oom(result, self._layout.ranks - 1, self._planted("oom"), error)]

    def _memory(self) -> list[Row]:
        (self._runner.directory / "config.json").write_text(json.dumps(_MODEL))
        environ, backend = {**self._environ, **self._layout.variables}, self._layout.backend
        words = ["--model", "config.json", "--micro-batch", _BATCH, "--seq-len", _SEQ_LEN]
        words += ["--precision", "fp32", "--optimizer", "adam", "--optimizer-step", "foreach"]
        # The device's size does not matter, because only the tensors' bytes are compared.
        words += ["--device", "gpu:16" if backend == "nccl" else "cpu"]
        estimate = self._logged(self._runner.rankrun("memory", (words, environ)))
        words = ["--standalone", "--no-preflight", self._script("memory"), backend, _BATCH, _SEQ_LEN]
        return [verdicts.judge_memory(estimate, self._logged(self._runner.rankrun("run", (words, environ))))]

    def _finish(self) -> None:
        table, layout = self._table, self._layout
        how = f" with {backend}" if (backend := self._backend()) else ""
        if layout.shares_a_gpu:
            how += ", each with its own NCCL_HOSTID"
        table.system["jobs"] = f"{counted(layout.ranks, 'rank')} on {layout.where}{how}"
        listed, unfilled = {row.name for row in table.rows}, {**layout.left_out, **self._framework.left_out}
        table.rows += [left_out(name, reason) for name, reason in unfilled.items() if name not in listed]

    def _launch(self, job: str, options: Sequence[str], command: str = "run") -> Result:
        layout, timeout = self._layout, f"{self._runner.seconds / 2:g}"
        environ = {**self._environ, **layout.variables}
        # --hang-timeout ends the job even if the watch misses the hang and the doctor has been killed.
        words = [*options, "--hang-timeout", timeout, "--shutdown-timeout", "2"]
        words += [self._script(job), layout.backend]
        if not layout.shares_a_gpu:
            nodes = [(["--standalone", "--nproc-per-node", str(layout.ranks), *words], environ)]
        else:
            # NCCL refuses two ranks on one GPU only if their host ids are equal. Each rank is launched as a
            # separate node, so that the probe's ranks get the same NCCL_HOSTID as the job's.
            rendezvous = ["--platform", "local", "--nnodes", str(layout.ranks), "--join-timeout", timeout]
            rendezvous += ["--master-addr", "127.0.0.1", "--master-port", str(spare_port(None))]
            nodes = [
                (
                    [*rendezvous, "--node-rank", str(node), *words],
                    {**environ, "NCCL_HOSTID": f"doctor-{node}"},
                )
                for node in range(layout.ranks)
            ]
        return self._logged(self._runner.rankrun(command, *nodes))

    def _backend(self) -> str:
        return self._framework.backends.get(self._layout.backend, "")

    def _script(self, job: str) -> str:
        return f"{self._framework.name}_{job}.py"

    def _planted(self, job: str) -> Location:
        """Returns the line of a faulty job that rankrun must name."""
        lines = (_JOBS / self._script(job)).read_text().splitlines()
        return Location(self._script(job), next(n for n, line in enumerate(lines, 1) if "# planted" in line))

    def _logged(self, result: Result) -> Result:
        if is_debugging():
            sys.stderr.write(self._redactor.scrub(result.stdout + result.stderr))
        return result


def _skipping(checks: Sequence[str]) -> list[str]:
    return [word for check in checks for word in ("--skip", check)]


def _driver_version() -> str:
    import pynvml

    pynvml.nvmlInit()
    try:
        version = pynvml.nvmlSystemGetDriverVersion()
    finally:
        pynvml.nvmlShutdown()
    return version.decode() if isinstance(version, bytes) else str(version)
