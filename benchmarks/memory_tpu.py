"""Scores the estimate for JAX against the real TPU compiler, which runs with no TPU.

    python benchmarks/memory_tpu.py [PATTERN]            # against the recorded figures
    python benchmarks/memory_tpu.py --record [PATTERN]   # compiles again first; needs jax[tpu] and optax

The figure is the total of the compiler's buffer assignment on one chip: arguments, temporaries and outputs,
less what is aliased. It is the figure in an OOM error. `memory_analysis()` reports more, even more
than the chip has for a step that runs; where it was read too, it is recorded as `memory_analysis_gib`.

The steps are listed in memory/tpu_compiler.json. Those of workloads/tpu_step.py can be recorded again. Those
of MaxText were read from its train_compile in the same way.
"""

import argparse
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from importlib.metadata import version
from pathlib import Path

from rankrun_preflight.hardware.specs import CHIPS
from rankrun_preflight.memory.device import GIB
from rankrun_preflight.memory.estimates import xla
from rankrun_preflight.memory.models.shape import Attention, Experts, Latent, Layer, LayerGroup, Mlp, Shape
from rankrun_preflight.memory.settings import Settings

HERE = Path(__file__).parent
RECORD_FILE = HERE / "memory" / "tpu_compiler.json"


def shape_of(model):
    latent = Latent(**model["latent"]) if "latent" in model else None
    attention = Attention(model["heads"], model["kv_heads"], model["head_dim"], latent=latent)
    hidden, experts, dense = model["hidden"], model.get("experts"), model.get("dense")
    routed = experts and Experts(experts["count"], experts["active"], Mlp(experts["width"]))
    layer = Layer(hidden, attention, Mlp(model["mlp"]) if model["mlp"] else None, routed)
    first = [LayerGroup(Layer(hidden, attention, Mlp(dense["mlp"])), dense["layers"])] if dense else []
    layer_groups = (*first, LayerGroup(layer, model["layers"] - sum(run.length for run in first)))
    return Shape(hidden, model["vocabulary"], layer_groups, tied=model.get("tied", False))


def generation(step):
    return step["topology"].partition(":")[0]


def estimates(record, step):
    """The expected peak and the lower bound, in GiB."""
    job = shape_of(record["models"][step["model"]]), Settings(**step["settings"])
    expected = max(terms.total for terms in xla.training_peaks(*job).values())
    return expected / GIB, xla.least_peak(*job).total / GIB


def assigned_gib(record, step):
    """Stops the compiler once it has assigned buffers: generating code takes minutes more."""
    job = step["topology"], record["models"][step["model"]], vars(Settings(**step["settings"]))
    with tempfile.TemporaryDirectory() as dump:
        flags = f"--xla_dump_to={dump} --xla_dump_hlo_module_re=jit_step --xla_dump_hlo_as_text"
        command = [sys.executable, HERE / "workloads" / "tpu_step.py", json.dumps(job)]
        with subprocess.Popen(command, env={**os.environ, "XLA_FLAGS": flags}) as compiler:
            while True:
                ended = compiler.poll() is not None
                reports = "".join(path.read_text() for path in Path(dump).glob("*memory-usage-report.txt"))
                if total := re.search(r"Total bytes: (\d+) ", reports):
                    compiler.kill()
                    return round(int(total[1]) / GIB, 2)
                if ended:
                    sys.exit(f"The compiler assigned no buffers for {label(step)}")
                time.sleep(0.2)


def write(record):
    """One model or step a line."""
    models = ",\n".join(
        f"  {json.dumps(name)}: {json.dumps(model)}" for name, model in record["models"].items()
    )
    steps = ",\n".join(f"  {json.dumps(step)}" for step in record["steps"])
    notes = "".join(f' "{key}": {json.dumps(record[key])},\n' for key in ("versions", "sets"))
    RECORD_FILE.write_text(f'{{\n{notes} "models": {{\n{models}\n }},\n "steps": [\n{steps}\n ]\n}}\n')


def label(step):
    settings = dict(step["settings"])
    batch = f"{settings.pop('micro_batch')}x{settings.pop('seq_len')}"
    usual = {"world_size": settings["world_size"], "zero": 3, "optimizer": "adamw"}
    rest = [
        value if isinstance(value, str) else f"{name}={value}"
        for name, value in settings.items()
        if usual.get(name) != value
    ]
    return " ".join([step["set"], step["program"], step["topology"], step["model"], batch, *rest])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("pattern", nargs="?", default="")
    parser.add_argument("--record", action="store_true")
    options = parser.parse_args()
    record = json.loads(RECORD_FILE.read_text())
    errors = defaultdict(list)
    print("compiler estimate  error   least")
    for step in (step for step in record["steps"] if re.search(options.pattern, label(step))):
        if options.record and step["program"] == "tpu_step":
            step["gib"] = assigned_gib(record, step)
            record["versions"].update({name: version(name) for name in ("jax", "libtpu")})
            write(record)
        expected, least = estimates(record, step)
        error = expected / step["gib"] - 1
        too_large = " (OOM)" if step["gib"] > CHIPS[generation(step)].usable else ""
        print(f"{step['gib']:8.2f} {expected:8.2f} {error:+6.1%} {least:7.2f}  {label(step)}{too_large}")
        for group in ("all", generation(step), step["program"]):
            errors[step["set"], group].append(error)
    print()
    for group, found in sorted(errors.items()):
        mean, close = statistics.mean(map(abs, found)), sum(abs(error) <= 0.1 for error in found)
        worst = max(found, key=abs)
        print(
            f"{' '.join(group):22} mean {mean:5.1%}, worst {worst:+6.1%}, {close} of {len(found)} within 10%"
        )


if __name__ == "__main__":
    main()
