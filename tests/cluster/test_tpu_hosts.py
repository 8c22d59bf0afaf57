"""Launches on hosts whose sysfs shows TPU chips."""

import pytest

from harness import CASES
from harness.hardware import DUMP, dumped
from harness.launching import free_port
from harness.xla_scripts import SCRIPT, STYLES, derive

PROFILE = CASES / "healthy/profile_everywhere_jax.py"
TOPOLOGY = (
    *("TPU_CHIPS_PER_PROCESS_BOUNDS", "TPU_PROCESS_BOUNDS", "TPU_VISIBLE_CHIPS"),
    *("TPU_PROCESS_PORT", "TPU_PROCESS_ADDRESSES", "CLOUD_TPU_TASK_ID"),
)


@pytest.mark.parametrize(
    ("name", "hosts", "host_bounds", "bounds"),
    [("v4-16", 2, "1,1,2", "2,2,2"), ("v6e-16", 4, "2,2,1", "4,4,1")],
)
def test_tpu_topology(lab, tpu, xla, name, hosts, host_bounds, bounds):
    pod = {
        "TPU_ACCELERATOR_TYPE": name,
        "TPU_WORKER_HOSTNAMES": ",".join(f"w{host}" for host in range(hosts)),
        "TPU_HOST_BOUNDS": host_bounds,
        "TPU_CHIPS_PER_HOST_BOUNDS": "2,2,1",
    }
    workers = [
        {**pod, "TPU_WORKER_ID": str(hosts - 1 - node)} for node in range(hosts)
    ]  # worker 0 comes last
    command = tpu(name.partition("-")[0])
    for node in lab.nodes(
        *[f"--master-addr 127.0.0.1 --runtime xla --nproc tpu {DUMP}"] * hosts, env=workers, command=command
    ):
        node.ends()
    given = dumped(lab, 4 * hosts)
    bare = [{name: value for name, value in environ.items() if name not in TOPOLOGY} for environ in given]
    derived = derive(lab, xla, "tpu", given + bare)
    assert derived == given + given
    assert {
        (e["TPU_PROCESS_BOUNDS"], e["PJRT_DEVICE"], e["TORCHELASTIC_USE_AGENT_STORE"]) for e in given
    } == {(bounds, "TPU", "True")}
    assert sorted(int(environ["CLOUD_TPU_TASK_ID"]) for environ in given) == list(range(4 * hosts))


@pytest.mark.parametrize(
    ("source", "ranks"),
    [
        ("xmp.spawn(f)", 4),
        ("torch_xla.launch(f)", 4),
        ("xmp.spawn(f, nprocs=flags.cores)", 1),
        ("torch_xla.device()", 1),
    ],
)
def test_the_default_on_a_tpu_is_what_the_script_would_have_started(lab, tpu, source, ranks):
    lab.write("job.py", f"import torch_xla\n{source}")
    assert f"ranks here  {ranks}" in lab.run("--dry-run job.py", command=tpu("v4")).out


@pytest.mark.parametrize(("source", "ranks"), [("import torch_xla", 8), ("import jax", 4)])
def test_a_7x_chip_has_two_torch_xla_ranks_and_one_of_jax(lab, tpu, source, ranks):
    lab.write("job.py", source)
    assert f"ranks here  {ranks}" in lab.run("--dry-run --nproc tpu job.py", command=tpu("tpu7x")).out


def test_a_tpu_without_libtpu_is_no_silent_cpu_job(lab, xla, tpu):
    lab.script(SCRIPT.format(STYLES["launch"]))
    command = tpu("v4", chips=1, command=(xla, "-m", "rankrun"))
    job = lab.run("check job.py", command=command, exits=78, env={"TPU_ACCELERATOR_TYPE": "v4-8"})
    assert "libtpu" in job.cause["message"]


@pytest.mark.parametrize(("family", "ranks", "fix"), [("v6e", 3, "1, 2 or 4"), ("tpu7x", 8, "1, 2 or 4")])
def test_a_division_of_a_tpu_that_cannot_be_made_is_refused(lab, tpu, family, ranks, fix):
    words = f"check --skip reachability,cpus-few --nproc {ranks} {PROFILE}"
    job = lab.run(words, command=tpu(family), env={"JAX_PLATFORMS": ""}, exits=78)
    assert [finding["code"] for finding in job.report["findings"]] == ["tpu-indivisible"]
    assert fix in job.cause["fix"]


def test_a_division_of_a_tpu_whose_slice_is_unknown_is_not_judged(lab, tpu):
    silent = {"GCE_METADATA_IP": f"127.0.0.1:{free_port()}", "TPU_SKIP_MDS_QUERY": "", "JAX_PLATFORMS": ""}
    words = f"check --standalone --skip reachability,cpus-few --nproc 4 {PROFILE}"
    assert lab.run(words, command=tpu("v6e"), env=silent).report["findings"] == []


def test_a_tpu_worker_that_cannot_find_its_slice_says_so(lab, tpu):
    silent = {"GCE_METADATA_IP": f"127.0.0.1:{free_port()}", "TPU_SKIP_MDS_QUERY": ""}
    job = lab.run("--skip cpus-few --no-python true", command=tpu("v8t"), env=silent)
    assert "how many workers this TPU has" in job.cause["message"]
    assert job.report["check_notes"]["devices"] == "4 x TPU v8t"
