import pytest

from rankrun.core.report import UsageError


def test_precedence(plan_of):
    file = "nproc-per-node = 2"
    assert plan_of("x.py").nproc == 1
    assert plan_of("x.py", file).nproc == 2
    assert plan_of("x.py", file, PET_NPROC_PER_NODE="3").nproc == 3
    assert plan_of("x.py", file, PET_NPROC_PER_NODE="3", RANKRUN_NPROC_PER_NODE="4").nproc == 4
    assert plan_of("--nproc 5 x.py", file, PET_NPROC_PER_NODE="nonsense!").nproc == 5


@pytest.mark.parametrize(
    ("text", "kind"), [("1", "module"), ("true", "module"), ("0", "script"), ("", "script")]
)
def test_a_switch_from_an_environment_variable(plan_of, text, kind):
    assert plan_of("x", PET_MODULE=text).command.kind == kind


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("", (None, "localhost", 0)),
        ("--master-port 1234", (0, "127.0.0.1", 1234)),
        ("--nnodes 2:2 --node_rank 1 --master_addr a", (1, "a", 29500)),
        ("--nnodes 2 --rdzv-endpoint [::1]:7 --master-addr a", (0, "::1", 7)),
        ("--nnodes 2 --rdzv-backend c10d --rdzv-endpoint a", (None, "a", 29400)),
        ("--nnodes 1:4 --rdzv-backend c10d --rdzv-endpoint a", (None, "a", 29400)),
        ("--nnodes 1:4 --standalone", (None, "localhost", 0)),
        ("--standalone --master-port 5", (None, "localhost", 0)),
    ],
)
def test_the_rendezvous_address(plan_of, line, expected):
    rendezvous = plan_of(f"{line} x.py", MASTER_ADDR="unread", MASTER_PORT="1").rendezvous
    assert (rendezvous.node_rank, rendezvous.host, rendezvous.port) == expected


def test_the_grace_period(plan_of):
    assert plan_of("x").supervision.shutdown_timeout == 30
    assert plan_of("x", TORCH_ELASTIC_SHUTDOWN_TIMEOUT="7").supervision.shutdown_timeout == 7
    assert (
        plan_of("--shutdown-timeout 0 x", TORCH_ELASTIC_SHUTDOWN_TIMEOUT="7").supervision.shutdown_timeout
        == 0
    )


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("--nproc-per-nod3 2", ["--nproc-per-nod3", "did you mean --nproc-per-node?"]),
        ("--rdzv 2", ["ambiguous", "--rdzv-id"]),
        ("--nnodes 1:4", ["--nnodes", "elastic", "c10d"]),
        ("--nnodes 4:2", ["--nnodes", "MIN:MAX, so write 2:4"]),
        ("--nproc 0", ["--nproc-per-node", "at least 1"]),
        ("--nproc 99999999", ["at most 4096"]),
        ("--nnodes 2 --node-rank 2", ["--node-rank", "0 to 1"]),
        ("--master-port 70000", ["--master-port", "65535"]),
        ("--master-addr host:1", ["--master-addr", "not a host name"]),
        ("--rdzv-backend etcd", ["--rdzv-backend", "static, c10d"]),
        ("--nprocs 2", ["did you mean --nproc-per-node?"]),
        ("--hostsfile a", ["did you mean --hostfile?"]),
        ("--rdzv-backend c1od", ["did you mean c10d?"]),
        ("--rdzv-conf store_type=file", ["--rdzv-conf", "store_type"]),
        ("--standalone --nnodes 2", ["--standalone", "--nnodes"]),
        ("--skip symetry", ["--skip", "did you mean symmetry?"]),
        ("--tee 4", ["--tee", "0:1,1:2"]),
        ("--join-timeout nan", ["--join-timeout", "seconds"]),
        ("-m --no-python", ["--module", "--no-python"]),
        ("--logs-specs custom", ["--logs-specs", "not supported"]),
        ("--log-dir /dev/null/logs", ["--log-dir", "not a directory"]),
        ("--signals-to-handle SIGTREM", ["did you mean SIGTERM?"]),
        ("--env RANK=3", ["sets RANK itself"]),
        ("--gate profile=5", ["profile", "rank 5"]),
        ("--model nowhere.json", ["--model", "nowhere.json"]),
        ("--device h1000", ["--device", "h100"]),
        ("--role --standalone", ["--role needs a value"]),
    ],
)
def test_a_bad_option_is_named(plan_of, line, words):
    with pytest.raises(UsageError) as error:
        plan_of(f"{line} x.py")
    assert all(word in str(error.value) for word in words), error.value


def test_a_bad_environment_variable_is_named(plan_of):
    with pytest.raises(UsageError, match="PET_NNODES: expected a whole number"):
        plan_of("x.py", PET_NNODES="two")


@pytest.mark.parametrize(
    ("line", "name"),
    [
        ("--monitor-interval 1", "--monitor-interval"),
        ("--start-method fork", "--start-method"),
        ("--standalone --master-port 5", "--master-port"),
        ("--nnodes 2 --local-addr a", "--local-addr"),
        ("--nnodes 2 --rdzv-backend c10d --node-rank 1", "--node-rank"),
        ("--rdzv-conf read_timeout=5", "read_timeout"),
        ("--seq-len 2", "--seq-len"),
        ("--env UNSET", "UNSET"),
        ("--run-path -m", "--module"),
    ],
)
def test_no_option_is_ignored_in_silence(plan_of, line, name):
    plan_of(f"{line} x.py")
    (note,) = plan_of.notes
    assert name in note
    assert "has no effect" in note


def test_a_misspelt_environment_variable_is_pointed_out(plan_of):
    plan_of("x.py", PET_NPROCS_PER_NODE="2", PET_SHOP="cats")
    assert plan_of.notes == ["PET_NPROCS_PER_NODE has no effect; did you mean PET_NPROC_PER_NODE?"]
