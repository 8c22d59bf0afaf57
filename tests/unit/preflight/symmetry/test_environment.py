import pytest
from hypothesis import given
from hypothesis import strategies as st

from rankrun_preflight.redaction import Redactor
from rankrun_preflight.symmetry import environment as v


@pytest.fixture(scope="module")
def judge(spread, verdict, tmp_path_factory):
    root = tmp_path_factory.mktemp("root")

    def judge(*environs):
        flags = spread(*(v.read_compiler_flags(e, Redactor(e)) for e in environs))
        others = spread(*(v.read_variables(e, Redactor(e), root) for e in environs))
        return verdict(v.compare_compiler_flags(flags) + v.compare_variables(others))

    return judge


@pytest.mark.parametrize(
    ("name", "usual", "odd", "severity"),
    [
        ("XLA_FLAGS", "--xla_a=1", "--xla_a=2", "error"),
        ("XLA_FLAGS", "--xla_a=1", None, "error"),
        ("XLA_FLAGS", "--xla_a=1 --xla_a=2", "--xla_a=2", ""),
        ("XLA_FLAGS", "--xla_a=1.0 --xla_b=x,y", "--xla_b='y,x' --xla_a=1", ""),
        ("XLA_FLAGS", "--xla_dump_to=a --xla_gpu_per_fusion_autotune_cache_dir=c", None, ""),
        ("XLA_FLAGS", "--xla_force_host_platform_device_count=2", "", ""),
        ("LIBTPU_INIT_ARGS", "--xla_a=false", "--xla_a", "error"),
        ("LIBTPU_INIT_ARGS", "--xla_a=false", "--noxla_a", ""),
        ("LIBTPU_INIT_ARGS", "--xla_a=false", "--xla_a='", ""),
        ("NEURON_CC_FLAGS", "-O1", "-O2", "error"),
        ("NEURON_CC_FLAGS", "-O1 --model-type a --cache_dir=a", "--model_type=a --optlevel 1", ""),
        ("NCCL_ALGO", None, "Tree", "error"),
        ("NCCL_PROTO", "LL,Simple", "simple,ll", ""),
        ("NCCL_PROTO", "^LL,Simple", "LL,Simple", "error"),
        ("NCCL_BUFFSIZE", "4194304", "8388608", "error"),
        ("NCCL_BUFFSIZE", None, "4194304", "warning"),
        ("NCCL_IB_DISABLE", None, "1", "warning"),
        ("JAX_ENABLE_X64", None, "True", "error"),
        ("JAX_ENABLE_X64", None, "false", ""),
        ("TORCH_DISTRIBUTED_DEBUG", None, "DETAIL", "error"),
        ("TORCH_DISTRIBUTED_DEBUG", None, "INFO", ""),
        ("NEURON_CC_FLAGS", "--unlisted=a,b", "--unlisted=B,a", ""),
        ("NEURON_CC_FLAGS", "--unlisted=a", "--unlisted=b", "error"),
        ("XLA_FLAGS", "--xla_a=redis://:one@db", "--xla_a=redis://:two@db", "warning"),
        ("PYTORCH_CUDA_ALLOC_CONF", None, "expandable_segments:True", "warning"),
    ],
)
def test_severities(judge, name, usual, odd, severity):
    usual, odd = ({} if value is None else {name: value} for value in (usual, odd))
    assert judge(usual, odd, usual) == (severity and f"{severity} h1")


def test_what_belongs_to_the_host_is_not_even_sent(tmp_path):
    names = """NCCL_SOCKET_IFNAME GLOO_SOCKET_IFNAME NCCL_IB_HCA NCCL_IB_GID_INDEX NCCL_TOPO_FILE NCCL_DEBUG
    NCCL_DEBUG_SUBSYS NCCL_HOSTID CUDA_VISIBLE_DEVICES NEURON_RT_VISIBLE_CORES TPU_VISIBLE_CHIPS TPU_WORKER_ID
    TPU_WORKER_HOSTNAMES MEGASCALE_SLICE_ID JAX_PROCESS_ID NEURON_PJRT_PROCESS_INDEX SLURM_NODEID RAY_ADDRESS
    OMPI_COMM_WORLD_RANK SSH_CONNECTION OMP_NUM_THREADS TORCH_HOME JAX_COMPILATION_CACHE_DIR UCX_NET_DEVICES
    TORCH_JOB_SERVICE_PORT PATH HF_TOKEN NCCL_PLUGIN_TOKEN TORCH_API_KEY"""
    environ = dict.fromkeys(names.split(), "value")
    assert v.read_variables(environ, Redactor({}), tmp_path) == {}


def test_secrets_inside_other_values_are_masked(tmp_path):
    environ = {
        "HF_TOKEN": "Hunter22",
        "XLA_FLAGS": "--xla_a=Hunter22 --token=swordfish --xla_b=password=swordfish",
        "NCCL_OPTIONS": "Hunter22,api_key=swordfish",
    }
    redactor = Redactor(environ)
    sent = f"{v.read_variables(environ, redactor, tmp_path)}{v.read_compiler_flags(environ, redactor)}"
    assert "xla_a" in sent
    assert not any(secret in sent.lower() for secret in ("hunter22", "swordfish"))


def test_a_value_that_is_not_listed_is_sent_as_a_hash(tmp_path):
    environ = {"NCCL_PLUGIN_LOGIN": "swordfish", "NCCL_PLUGIN_SIZE": "4194304"}
    sent = v.read_variables(environ, Redactor(environ), tmp_path)
    assert sent["NCCL_PLUGIN_LOGIN"].startswith("<hidden ")
    assert sent["NCCL_PLUGIN_SIZE"] == "4194304"


def test_nccl_conf_counts_as_nccl_reads_it(tmp_path):
    (tmp_path / "etc").mkdir()
    (tmp_path / "etc/nccl.conf").write_text("NCCL_ALGO=Tree\nNCCL_PROTO=LL\nNCCL_NET=IB\n#NCCL_NTHREADS=1\n")
    (tmp_path / ".nccl.conf").write_text("NCCL_ALGO=Tree\nNCCL_PROTO=Simple\n")
    read = v.read_variables({"HOME": str(tmp_path), "NCCL_ALGO": "Ring"}, Redactor({}), tmp_path)
    assert read == {"NCCL_ALGO": "ring", "NCCL_PROTO": "simple", "NCCL_NET": "ib"}


@pytest.mark.parametrize(
    ("code", "is_lost"),
    [
        ("os.environ['XLA_FLAGS'] = '--xla_a'", True),
        ("export XLA_FLAGS=--xla_a", True),
        ("# os.environ['XLA_FLAGS'] = '--xla_a'", False),
        ("os.environ['XLA_FLAGS'] += ' --xla_a'", False),
        ('export XLA_FLAGS="$XLA_FLAGS --xla_a"', False),
    ],
)
def test_a_variable_that_the_job_replaces(code, is_lost):
    assert bool(v.overwritten(["XLA_FLAGS"], code)) == is_lost


SPELLINGS = [("", "=true", "=True", "=1"), ("=false", "=0"), ("=8", "=08", '="8"'), ("=a,b", "=b,a")]
FLAGS = st.dictionaries(st.sampled_from(["xla_a", "xla_b", "xla_c"]), st.sampled_from(SPELLINGS))


@given(FLAGS, FLAGS, st.sampled_from(["XLA_FLAGS", "LIBTPU_INIT_ARGS", "NEURON_CC_FLAGS"]), st.randoms())
def test_flags_differ_just_when_their_meaning_does(judge, usual, odd, variable, random):
    def written(flags):
        words = [f"--{name}{random.choice(spellings)}" for name, spellings in flags.items()]
        words.append(f"--xla_dump_to=d{random.randrange(9)}")
        random.shuffle(words)
        return {variable: "  ".join(words)}

    count = sum(usual.get(name) != odd.get(name) for name in usual | odd)
    assert judge(written(usual), written(usual), written(odd)) == "; ".join(["error h2"] * count)
