import pytest

from rankrun.runtimes.detection import apply_user_overrides, detect, why_job_may_still_work
from rankrun_preflight.hardware.inventory import Inventory
from rankrun_preflight.script.facts import ScriptFacts, inspect_python
from rankrun_preflight.script.traits import find_traits

EVERYTHING = dict.fromkeys(("torch", "torch-xla", "jax"), "1")


@pytest.mark.parametrize(
    ("imports", "source", "device", "environ", "expected"),
    [
        ("torch", "init_process_group('gloo')", "cpu", {}, "torch"),
        ("torch", "init_process_group('gloo')", "tpu", {}, "torch"),
        ("torch jax", "jax.distributed.initialize(); torch.distributed", "nvidia", {}, "jax"),
        ("jax", "", "neuron", {}, "jax"),
        ("torch torch_xla jax", "xmp.spawn(f)", "tpu", {}, "xla"),
        ("torch torch_xla", "torch_xla.launch(f)", "cpu", {}, "xla"),
        ("torch torch_xla", "'xla' if on_tpu else 'nccl'", "nvidia", {}, "torch"),
        ("torch torch_xla", "", "neuron", {}, "neuron"),
        ("torch torch_xla", "", "cpu", {"PJRT_DEVICE": "NEURON"}, "neuron"),
        ("neuronx_distributed", "", "neuron", {"NXD_CPU_MODE": "1"}, "torch"),
        ("transformers jax", "Trainer()", "nvidia", {}, "torch"),
        ("transformers", "Trainer()", "tpu", {}, "xla"),
        ("transformers", "Trainer()", "nvidia", {}, "torch"),
        ("numpy", "", "tpu", {}, "none"),
    ],
)
def test_from_the_script_and_the_devices(imports, source, device, environ, expected):
    script = ScriptFacts(
        versions=EVERYTHING, imports=tuple(imports.split()), traits=find_traits([source.encode()])
    )
    assert detect(apply_user_overrides(script, (), environ), True, Inventory(device), environ) == expected


@pytest.mark.parametrize(("versions", "arguments"), [(EVERYTHING, ["--backend=gloo"]), ({"torch": "1"}, [])])
def test_a_script_with_several_backends_on_a_tpu_host(versions, arguments):
    script = ScriptFacts(versions=versions, imports=("torch", "torch_xla"), traits=("gloo", "xmp-spawn"))
    assert detect(apply_user_overrides(script, arguments, {}), True, Inventory("tpu"), {}) == "torch"


@pytest.mark.parametrize(
    ("source", "backend", "fell_back", "is_certain"),
    [
        ("dist.init_process_group('gloo')", "gloo", False, True),
        ("dist.init_process_group(args.backend)", "nccl", False, True),
        ("import transformers; transformers.Trainer(model).train()", "gloo", False, True),
        ("import transformers; print('no Trainer')", "gloo", False, False),
        ("dist.TCPStore(host, port)", "gloo", False, False),
        ("dist.init_process_group('fake')", "gloo", False, False),
        ("dist.init_process_group('gloo', rank=0, world_size=1)", "gloo", False, False),
        ("os.environ[name] = 'lo'; dist.init_process_group('gloo')", "gloo", False, False),
        ("del os.environ['GLOO_SOCKET_IFNAME']; dist.init_process_group('gloo')", "gloo", False, False),
        ("os.environ['TOKENIZERS_PARALLELISM'] = '0'; dist.init_process_group('gloo')", "gloo", False, True),
        ("dist.init_process_group('gloo')  # os.environ['NCCL_DEBUG'] = 'INFO'", "gloo", False, True),
        ("dist.init_process_group('nccl' if torch.cuda.is_available() else 'gloo')", "nccl", False, True),
        ("dist.init_process_group('nccl' if args.gpu else 'gloo')", "nccl", False, False),
        ("dist.init_process_group('nccl')", "gloo", True, True),
        ("if torch.cuda.is_available(): dist.init_process_group('nccl')", "gloo", True, False),
    ],
)
def test_whether_a_failed_probe_means_that_the_job_would_fail(
    tmp_path, source, backend, fell_back, is_certain
):
    (script := tmp_path / "job.py").write_text(f"import os, torch, torch.distributed as dist\n{source}")
    assert (
        why_job_may_still_work("torch", inspect_python("script", str(script)), backend, fell_back) == ""
    ) == is_certain


@pytest.mark.parametrize(
    ("imports", "runtime"), [(("jax",), "jax"), (("torch_neuronx",), "torch"), ((), "none")]
)
def test_the_native_backend_claims_only_scripts_of_torch(imports, runtime):
    script = ScriptFacts(imports=imports, versions={"jax": "0.10"}, packages={"torch-neuronx": "2.13"})
    assert detect(script, True, Inventory("neuron"), {}) == runtime
