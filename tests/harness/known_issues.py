"""For each packaged known issue, a job on which it fires and healthy jobs that look like it."""

JAX = {"runtime": "jax", "imports": ("jax",)}
XLA = {"runtime": "xla", "imports": ("torch", "torch_xla")}
NEURON = {"runtime": "neuron", "device": "neuron", "imports": ("torch", "torch_neuronx")}
CUDA = {"runtime": "torch", "device": "nvidia", "imports": ("torch",), "nproc": 8}
MAXTEXT = ("attention=cudnn_flash_te", "dcn_fsdp_parallelism=2", "ici_tensor_parallelism=8")


def having(**versions):
    return {"packages": {name.replace("_", "-"): version for name, version in versions.items()}}


def setting(**environ):
    return {"environ": environ}


def removed(flag, first_without, last_with):
    job = JAX | having(jaxlib=first_without) | setting(XLA_FLAGS=f"--xla_dump_to=x --{flag}")
    return job, having(jaxlib=last_with), setting(XLA_FLAGS=f"--xla_dump_to={flag}"), {"runtime": "torch"}


# The job on which an entry fires, then changes that each make it healthy.
CASES = {
    "neuron-sdk-2-25-phase-hang": (
        NEURON | having(torch_neuronx="2.7.0.2.9.9357+08a4f3ba") | {"script": "xmp.spawn(work)"},
        having(torch_neuronx="2.7.0.2.8.6734", libneuronxla="2.2.4410.0", neuronx_distributed="0.13.14393"),
        having(
            torch_neuronx="2.7.0.2.10.13553", libneuronxla="2.2.12677.0", neuronx_distributed="0.15.22404"
        ),
        {"script": "work()  # not xmp.spawn"},
        {"runtime": "torch", "device": "cpu", "imports": ("torch",)},
    ),
    "cudnn-flash-fsdp-tp-hang": (
        JAX | {"nnodes": 2, "arguments": MAXTEXT},
        {"nnodes": 1},
        {"arguments": (*MAXTEXT, "attention=dot_product")},
        {"arguments": (*MAXTEXT, "dcn_fsdp_parallelism=1")},
        {"arguments": MAXTEXT[:2]},
    ),
    "transformers-neuron-warmup": (
        NEURON
        | having(transformers="5.13.1")
        | {"imports": ("transformers",), "script": "Model.from_pretrained(name, device_map='neuron')"},
        having(transformers="5.14.0"),
        having(transformers="4.49.0"),
        {"script": "Model.from_pretrained(name).to(device)"},
        {"imports": ("torch",)},
        CUDA | {"imports": ("transformers",)},
    ),
    "jaxlib-newer-than-jax": (
        JAX | having(jax="0.9.2", jaxlib="0.10.0"),
        having(jax="0.10.0.dev20260401+abc", jaxlib="0.10.0"),
        having(jax="", jaxlib="0.10.0"),
        {"runtime": "torch", "imports": ("torch",)},
    ),
    "jaxlib-too-old": (
        JAX | having(jax="0.10.2", jaxlib="0.10.0"),
        having(jax="0.10.2", jaxlib="0.10.1"),
        having(jax="0.4.30", jaxlib="0.4.27"),
        having(jax="0.11.0.dev20260701", jaxlib="0.10.2"),
        having(jax="0.12.1", jaxlib="0.12.0"),
    ),
    "jax-cuda-plugin-mismatch": (
        JAX | {"device": "nvidia"} | having(jaxlib="0.10.2", jax_cuda12_plugin="0.9.0"),
        having(jaxlib="0.10.2", jax_cuda12_plugin="0.9.0", jax_cuda13_plugin="0.10.2"),
        {"device": "cpu"},
    ),
    "jax-two-memory-fractions": (
        JAX
        | {"device": "nvidia"}
        | having(jaxlib="0.10.2")
        | setting(XLA_CLIENT_MEM_FRACTION=".9", XLA_PYTHON_CLIENT_MEM_FRACTION=".9"),
        setting(XLA_CLIENT_MEM_FRACTION=".9", XLA_PYTHON_CLIENT_MEM_FRACTION=""),
        having(jaxlib="0.4.31"),
        {"device": "tpu"},
    ),
    "libtpu-multislice-corruption": (
        JAX | {"device": "tpu", "nnodes": 8} | having(libtpu_nightly="0.1.dev20240911+nightly"),
        having(libtpu_nightly="0.1.dev20240916"),
        {"nnodes": 1},
    ),
    "jax-cpu-collectives-off": (
        JAX | having(jax="0.5.0") | {"nproc": 2, "script": "jax.distributed.initialize()"},
        having(jax="0.5.1"),
        {"script": "update('jax_cpu_collectives_implementation', 'gloo'); jax.distributed.initialize()"},
    ),
    "xla-async-flags-removed": removed("xla_gpu_enable_async_all_gather=true", "0.4.27", "0.4.26"),
    "xla-fp-conversions-flag-removed": removed("xla_gpu_simplify_all_fp_conversions", "0.4.29", "0.4.28"),
    "xla-softmax-flag-removed": removed("xla_gpu_enable_triton_softmax_fusion=false", "0.5.1", "0.5.0"),
    "xla-graph-level-flag-removed": removed("xla_gpu_graph_level=0", "0.7.2", "0.7.1"),
    "tpu-flag-in-xla-flags": (
        JAX | setting(XLA_FLAGS="--xla_tpu_enable_async_collective_fusion=true"),
        setting(LIBTPU_INIT_ARGS="--xla_tpu_enable_async_collective_fusion=true"),
        setting(XLA_FLAGS="--xla_tpu_detect_nan=true"),
    ),
    "xla-pass-lists-conflict": (
        setting(XLA_FLAGS="--xla_disable_hlo_passes=algsimp --xla_enable_hlo_passes_only=dce"),
        setting(XLA_FLAGS="--xla_disable_hlo_passes=algsimp --xla_disable_hlo_passes=dce"),
    ),
    "torch-eager-nccl-hang": (
        CUDA | having(torch="2.7.0+cu126") | {"script": "dist.init_process_group(device_id=device)"},
        having(torch="2.7.1+cu126"),
        having(torch="2.7.0", nvidia_nccl_cu12="2.27.3"),
        setting(TORCH_NCCL_USE_COMM_NONBLOCKING="0"),
        {"script": "dist.init_process_group(); DDP(model, device_ids=[0])"},
    ),
    "nccl-ll128-corruption": (
        CUDA | having(nvidia_nccl_cu12="2.18.1") | {"family": "NVIDIA H100 80GB HBM3", "nnodes": 2},
        having(nvidia_nccl_cu12="2.18.3"),
        setting(NCCL_PROTO="^LL128"),
        {"nnodes": 1},
    ),
    "nccl-arm-hang": (
        CUDA | having(nvidia_nccl_cu13="2.29.2") | {"family": "NVIDIA GB200"},
        having(nvidia_nccl_cu13="2.29.3"),
        {"family": "NVIDIA H200"},
    ),
    "torch-xla-mismatch": (
        XLA | having(torch="2.13.0+cpu", torch_xla="2.9.0"),
        having(torch="2.9.1+cpu", torch_xla="2.9.0"),
        {"runtime": "torch", "imports": ("torch",)},
    ),
    "torch-xla-cuda-removed": (
        XLA | having(torch_xla="2.9.0") | setting(PJRT_DEVICE="CUDA"),
        having(torch_xla="2.8.1"),
        setting(PJRT_DEVICE="TPU"),
    ),
    "torch-xla-ordinal-api-removed": (
        XLA | having(torch_xla="2.7.0") | {"script": "rank = xm.get_ordinal()"},
        having(torch_xla="2.6.1"),
        {"script": "rank = xm.get_local_ordinal()"},
    ),
    "torch-xla-fp16-ignored": (
        XLA | having(torch_xla="2.5.0") | setting(XLA_USE_FP16="1"),
        having(torch_xla="2.4.0"),
        setting(XLA_USE_FP16="0", XLA_USE_BF16="1"),
    ),
    "torch-neuronx-placeholder": (
        NEURON | having(torch_neuronx="1.0"),
        having(torch_neuronx="1.13.1.1.9.0"),
        CUDA,
    ),
    "neuron-placeholder": (
        NEURON | having(neuronx_distributed="0.1", neuronx_cc="1.0.post1"),
        having(neuronx_distributed="0.1.0", neuronx_cc="2.21.18209.0"),
        CUDA,
    ),
    "libneuronxla-mismatch": (
        NEURON | having(torch_neuronx="2.6.0.2.8.6734", libneuronxla="2.1.714.0"),
        having(torch_neuronx="2.6.0.2.8.6734", libneuronxla="2.2.4410.0"),
        having(torch_neuronx="2.5.1.2.4.0", libneuronxla="2.1.714.0"),
    ),
    "neuron-lnc-unsupported": (
        NEURON | {"family": "trn1"} | setting(NEURON_CC_FLAGS="--lnc 2"),
        {"family": "trn2"},
        setting(NEURON_CC_FLAGS="--lnc 1"),
    ),
    "neuron-lnc-invalid": (
        NEURON | setting(NEURON_LOGICAL_NC_CONFIG="8"),
        setting(NEURON_LOGICAL_NC_CONFIG="2"),
    ),
}
