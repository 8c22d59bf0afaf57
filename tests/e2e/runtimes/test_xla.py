"""Real torch-xla. On the CPU it does not communicate, so these test its start and its set-up code."""

import pytest

from harness.hardware import DUMP, dumped
from harness.xla_scripts import SCRIPT, STYLES, derive


@pytest.fixture
def run(lab, xla):
    return lambda words, **options: lab.run(words, command=(xla, "-m", "rankrun"), **options)


@pytest.mark.parametrize("style", STYLES)
def test_each_style_starts_once_in_each_rank(lab, run, style):
    lab.script(SCRIPT.format(STYLES[style]))
    assert run("--nproc 2 --skip reachability job.py").printed == [[0, 14, True], [1, 14, True]]


def test_a_process_with_two_devices_runs_on_both(lab, run):
    lab.script(SCRIPT.format(STYLES["spawn"]))
    job = run("job.py", env={"PJRT_DEVICE": "CPU", "CPU_NUM_DEVICES": "2"})
    assert job.report["checks"]["reachability"] == "unchecked"
    assert job.out.count("14.0") == 2


def test_spmd_is_probed_with_a_sharded_sum(lab, run):
    lab.script("import torch_xla.runtime as xr; xr.use_spmd()")
    report = run("check job.py", env={"CPU_NUM_DEVICES": "2"}).report
    assert (report["checks"]["reachability"], report["check_notes"]["reachability"]) == ("pass", "XLA")


def test_worlds_of_one_are_refused(lab, run):
    lab.script(SCRIPT.format(STYLES["launch"]))
    job = run("--nproc 2 job.py", exits=78)
    assert (job.cause["code"], job.out) == ("world-split", "")


def test_a_phase_with_torch_xla(lab, xla):
    lab.script(SCRIPT.format(STYLES["rankrun"]))
    job = lab.run("job.py", command=(xla,))
    assert job.printed == [[0, 14, False]]
    assert "Checks passed" in job.err
    assert "reachability" not in job.err  # only a pass goes unnamed


def test_two_trainium_hosts(lab, hardware, xla):
    hardware.trn1()
    leaked = {"NEURON_PJRT_PROCESSES_NUM_DEVICES": "1,1,1,1,1,1,1,1", "NEURON_RT_VISIBLE_CORES": "0-31"}
    for node in lab.nodes(*[f"--runtime neuron --nproc neuron {DUMP}"] * 2, env=[{}, leaked]):
        node.ends()
    derived = derive(lab, xla, "neuron", dumped(lab, 64))
    names = ("NEURON_PJRT_PROCESS_INDEX", "NEURON_RT_VISIBLE_CORES", "NEURON_PJRT_WORLD_SIZE", "FI_PROVIDER")
    assert [list(map(environ.get, names)) for environ in derived] == [
        [str(rank), str(rank % 32), "64", "efa"] for rank in range(64)
    ]
    assert len({environ["NEURON_RT_ROOT_COMM_ID"] for environ in derived}) == 1


def test_a_neuron_device_without_its_library_is_no_silent_cpu_job(lab, run, hardware):
    lab.script(SCRIPT.format(STYLES["launch"]))
    hardware.trn1(devices=1)
    assert "libneuronxla" in run("check job.py", exits=78).cause["message"]


def test_a_single_rank_spawns_clean_phases_as_plain_python_would(lab, run):
    script = SCRIPT.format("xmp.spawn(work, args=(7,)); xmp.spawn(work, args=(8,))")
    lab.script(
        script.replace("in_place =", "dist.init_process_group('xla', init_method='xla://'); in_place =")
    )
    assert run("--no-preflight job.py").printed == [[0, 14, False], [0, 16, False]]


def test_an_unused_spmd_option_leaves_one_neuroncore_to_a_rank(lab, hardware):
    hardware.trn1(devices=1)
    lab.script("if False: import torch_xla; xr.use_spmd()\nprint(os.environ.get('NEURON_RT_VISIBLE_CORES'))")
    assert lab.run("--no-preflight --nproc 2 job.py").out == "None\n" * 2


@pytest.mark.parametrize(("words", "calls"), [("job.py", 3), ("job.py debug", 1), ("--nproc 1 job.py", 1)])
def test_launch_with_a_debug_flag_uses_every_device_unless_one_is_asked_for(lab, run, words, calls):
    lab.script(SCRIPT.format("torch_xla.launch(work, args=(7,), debug_single_process='debug' in sys.argv)"))
    assert run(f"--skip reachability {words}", env={"CPU_NUM_DEVICES": "3"}).out.count("14.0") == calls


def test_ranks_that_form_worlds_of_one_are_told_so(lab, run):
    lab.script(SCRIPT.format(STYLES["launch"]))
    (finding,) = run("--nproc 2 --skip reachability job.py").report["findings"]
    assert "torch-xla formed a world of 1, but the job has 2 ranks" in finding["message"]


def test_neuron_parallel_compile_gets_no_probe(lab, run, hardware):
    hardware.trn1(devices=1)
    lab.script(SCRIPT.format(STYLES["launch"]))
    job = run("check --nproc 2 job.py", env={"NEURON_EXTRACT_GRAPHS_ONLY": "1"})
    assert job.report["check_notes"]["reachability"].startswith("neuron_parallel_compile")


@pytest.mark.parametrize(
    ("source", "exits", "codes"),
    [
        ("torch.distributed.init_process_group('neuron')", 78, ["too-many-ranks"]),
        ("torch.ones(1).to('neuron')", 0, ["too-many-ranks"]),
        ("torch.distributed.init_process_group('gloo')", 0, []),
    ],
)
def test_the_neuroncores_are_checked_for_the_native_backend(lab, hardware, source, exits, codes):
    hardware.trn1(devices=1)
    lab.write("job.py", f"import torch\n{source}")
    job = lab.run("check --skip reachability,cpus-few --nproc 3 job.py", exits=exits)
    assert [finding["code"] for finding in job.report["findings"]] == codes


def test_a_script_that_asks_for_one_process_is_not_told_that_it_is_small(lab, run):
    lab.script(SCRIPT.format("xmp.spawn(work, args=(7,), nprocs=1)"))
    assert run("--nproc 2 --skip reachability job.py").report["findings"] == []
