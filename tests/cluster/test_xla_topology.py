"""Each way in which torch-xla's examples and docs start gives libtpu what plain Python gives it."""

import pytest

from harness import eventually
from harness.launching import free_port

SCRIPT = """
    import argparse, torch, torch.distributed as dist, torch_xla, torch_xla.runtime as xr
    import torch_xla.distributed.xla_backend, torch_xla.distributed.xla_multiprocessing as xmp
    def work(index): torch_xla.device()
    def join(index): {}
    flags = argparse.Namespace(debug="debug" in sys.argv, cores=None)
    if __name__ == "__main__":
        {}
"""
JOIN = "dist.init_process_group('xla', init_method='xla://')"
# The script, its arguments, and whether it has a process for each device. A fork only saves the test's time.
STYLES = {
    "launch": ("torch_xla.launch(work, args=())", "", True),
    "launch with a group": ("torch_xla.launch(join, start_method='fork')", "", True),
    "debug flag off": ("torch_xla.launch(join, (), 'fork', debug_single_process=flags.debug)", "", True),
    "debug flag on": ("torch_xla.launch(work, debug_single_process=flags.debug)", "debug", False),
    "spawn": ("xmp.spawn(work, start_method='fork')", "", True),
    "spawn with a count": ("xmp.spawn(join, nprocs=flags.cores, start_method='fork')", "", True),
    "one device": ("torch.ones(1, device='xla')", "", False),
    "SPMD": ("xr.use_spmd(); xr.global_runtime_device_count()", "", False),
    "SPMD with gloo": ("xr.use_spmd(); dist.init_process_group('gloo', init_method='xla://')", "", False),
}
# For each TPU type: the chips on a host, the processes on a host, the grid of chips and the grid of hosts.
TPUS = {
    "v4-8": (4, 4, "2,2,1", "1,1,1"),
    "v4-16": (4, 4, "2,2,1", "1,1,2"),
    "v6e-8": (8, 8, "2,4,1", "1,1,1"),
    "tpu7x-8": (4, 8, "2,2,1", "1,1,1"),
}
CASES = [
    *(("v4-8", style) for style in ("launch", "debug flag on", "spawn with a count", "SPMD with gloo")),
    *(("v4-16", style) for style in ("debug flag off", "SPMD with gloo")),
    *(("v6e-8", style) for style in ("debug flag off", "one device")),
    ("tpu7x-8", "spawn"),
]


def seen_by_libtpu(lab, prefix, count, launches):
    def files():
        assert all(launch.process.poll() is None for launch in launches), launches
        return list(lab.folder.glob(f"{prefix}.*"))

    eventually(lambda: len(files()) >= count, launches.__repr__)
    environs = [
        [entry for entry in file.read_text().split("\0") if "TPU_" in entry.partition("=")[0]]
        for file in files()
    ]
    lab.close()
    return sorted(map(sorted, environs))


@pytest.mark.parametrize(("kind", "style"), CASES)
def test_libtpu_gets_the_same_topology(lab, xla, hardware, tpu, kind, style):
    (call, arguments, is_divided), (chips, processes, chip_bounds, host_bounds) = STYLES[style], TPUS[kind]
    hosts = ["127.0.0.1", "127.0.0.2"][: int(host_bounds[-1])]
    lab.script(SCRIPT.format(JOIN if "join" in call else "pass", call))
    hardware.libtpu()
    python = tpu(kind.partition("-")[0], chips, command=(xla,))
    lab.environ.update(
        TPU_ACCELERATOR_TYPE=kind,
        TPU_WORKER_HOSTNAMES=",".join(hosts),
        TPU_HOST_BOUNDS=host_bounds,
        TPU_CHIPS_PER_HOST_BOUNDS=chip_bounds,
    )
    # The stand-in cannot answer a probe, which one rank on one host does not get.
    launcher = f"-m rankrun --master-port {free_port()} --skip reachability" if hosts[1:] else "-m rankrun"
    if is_divided and "flags" not in call:
        launcher += " --skip reachability"
    seen = {}
    for name, words in {"python": "", "rankrun": launcher}.items():
        variables = [{"SEEN": name, "TPU_WORKER_ID": str(worker)} for worker in range(len(hosts))]
        launches = [lab.start(f"{words} job.py {arguments}", command=python, env=env) for env in variables]
        seen[name] = seen_by_libtpu(lab, name, len(hosts) * (processes if is_divided else 1), launches)
    assert seen["rankrun"] == seen["python"]
