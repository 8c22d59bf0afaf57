"""Records of format 1 still open. Commit c3b02a2 wrote data/format-1.json for `JOB` and `FLAGS`."""

import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from rankrun.runs.last_good import changes_since_last_good, remember, take_snapshot
from rankrun_preflight.known_issues.facts import Job

JOB = Job(
    packages={"torch": "2.12.0"},
    python="3.11.4",
    environ={
        "NCCL_ALGO": "Ring",
        "CUDA_VISIBLE_DEVICES": "0,1",
        "XLA_FLAGS": "--xla_a=true --xla_b=swordfish0",
        "NEURON_CC_FLAGS": "--hub-token=swordfish1",
        "MYSQL_PWD": "swordfish2",
        "NCCL_NET": "swordfish2",
        "REDIS_URL": "redis://:swordfish3@db:6379/0",
        "ALERTS": "https://hooks.slack.com/services/swordfish4/B0/Zk3Lq9Xw2Rt7Vb5Nm8Ps4Dy6",
        "HF_TOKEN": "swordfish0",
        "DATABASE": "postgres://me:swordfish5@db/a?password=swordfish6&x=1",
        "EMPTY_TOKEN": "",
        "PLAIN": "swordfish7",
        "LONG": "swordfish8 " + "/usr/lib:" * 500,
    },
    arguments=("swordfish9", "--lr", "0.1", "--api-key", "-swordfish", "--cache=redis://:swordfish3@db"),
    nproc=2,
)
FLAGS = {"steps": "10", "queue": '"redis://:swordfish3@db"'}


@pytest.fixture
def changes(tmp_path):
    state = {"RANKRUN_STATE_DIR": str(tmp_path)}
    remember("job", take_snapshot(Job(), {}, ""), "", state)
    (path,) = tmp_path.rglob("*.json")
    shutil.copy(Path(__file__).with_name("data") / "format-1.json", path)

    def changes(job=JOB, flags=FLAGS, digest="digest"):
        finding = changes_since_last_good("job", take_snapshot(job, flags, digest), state)
        assert "fish" not in str(finding)
        return finding and [" ".join(line.split()) for line in finding.message.split("\n")[1:]]

    return changes


def test_the_same_job_has_not_changed(changes):
    assert changes() is None


@pytest.mark.parametrize("name", [name for name, value in JOB.environ.items() if "fish" in value])
def test_a_changed_or_removed_value_is_found_and_masked(changes, name):
    other = JOB.environ[name].replace("swordfish", "goldcarp")
    (line,) = changes(replace(JOB, environ={**JOB.environ, name: other}))
    assert name in line
    (line,) = changes(replace(JOB, environ={k: v for k, v in JOB.environ.items() if k != name}))[-1:]
    assert line.endswith("-> not set")


def test_every_part_is_read(changes):
    environ = {**JOB.environ, "NCCL_ALGO": "Tree", "XLA_FLAGS": "--xla_a=0 --xla_b=swordfish0"}
    arguments = tuple(word.replace("0.1", "0.2") for word in JOB.arguments)
    job = replace(JOB, packages={"torch": "2.13.0"}, environ=environ, arguments=arguments, nproc=4)
    assert changes(job, {**FLAGS, "steps": "20"}, "new") == [
        "version torch: 2.12.0 -> 2.13.0",
        "compiler XLA_FLAGS --xla_a: true -> 0",
        "flag steps: 10 -> 20",
        "variable NCCL_ALGO: Ring -> Tree",
        "size ranks per node: 2 -> 4",
        "argument --lr: 0.1 -> 0.2",
        "script its content",
    ]


def test_old_arguments_and_flags_are_masked(changes):
    lines = changes(replace(JOB, arguments=()), {})
    assert [line.partition(":")[0] for line in lines if "<" in line] == [
        "flag queue",
        "argument --api-key",
        "argument --cache",
        "argument 1",
    ]
