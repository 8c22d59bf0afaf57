"""A failure is compared with the job's last good run, and history never costs a job anything."""

import json
import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from rankrun.runs.last_good import changes_since_last_good, remember, take_snapshot
from rankrun_preflight.known_issues.facts import Job

GOOD = Job(
    packages={"torch": "2.12.0", "rich": "14.0"},
    python="3.11.4",
    environ={
        "XLA_FLAGS": "--xla_a=1 --xla_b",
        "NCCL_ALGO": "Ring",
        "FAST": "1",
        "CUDA_VISIBLE_DEVICES": "0,1",
    },
    arguments=("data", "--lr", "0.1", "steps=5"),
)
SNAPSHOT = take_snapshot(GOOD, {}, "digest")


@pytest.fixture
def state(tmp_path):
    environ = {"RANKRUN_STATE_DIR": str(tmp_path / "state")}
    remember("job", SNAPSHOT, "run-1", environ)
    return environ


@pytest.fixture
def record(state, tmp_path):
    (path,) = tmp_path.rglob("*.json")
    return path


def changes(state, flags=None, digest="digest", **fields):
    finding = changes_since_last_good(
        "job", take_snapshot(replace(GOOD, **fields), flags or {}, digest), state
    )
    return finding and [" ".join(line.split()) for line in finding.message.split("\n")[1:]]


def test_changes_come_likeliest_cause_first(state):
    environ = {"XLA_FLAGS": "--xla_b --xla_a=2", "FAST": "0", "CUDA_VISIBLE_DEVICES": "0"}
    packages = {"torch": "2.13.0", "rich": "15.0"}
    arguments = ("data", "--lr=0.2", "steps=5")
    assert changes(
        state, {"profile": "true"}, "new", environ=environ, packages=packages, arguments=arguments, nnodes=2
    ) == [
        "version torch: 2.12.0 -> 2.13.0",
        "compiler XLA_FLAGS --xla_a: 1 -> 2",
        "flag profile: not set -> true",
        "variable CUDA_VISIBLE_DEVICES: 2 devices -> 1 device",
        "variable NCCL_ALGO: Ring -> not set",
        "size nodes: 1 -> 2",
        "argument --lr: 0.1 -> 0.2",
        "script its content",
        "version rich: 14.0 -> 15.0",
        "variable FAST: 1 -> 0",
    ]


def test_the_finding_names_the_run(state):
    finding = changes_since_last_good("job", replace(SNAPSHOT, script_digest="new"), state)
    assert (finding.code, finding.severity) == ("changed-since-last-good", "warning")
    assert "1 thing has changed" in finding.message
    assert "run-1" in finding.message
    assert changes_since_last_good("other job", replace(SNAPSHOT, script_digest="new"), state) is None


def test_a_new_login_allocation_or_spelling_is_no_change(state):
    volatile = (
        "SLURM_JOB_ID SSH_AUTH_SOCK OLDPWD SHLVL _ TMUX HOSTNAME MASTER_PORT XDG_SESSION_ID WANDB_RUN_ID"
    )
    environ = {**GOOD.environ, **dict.fromkeys(volatile.split(), "7"), "CUDA_VISIBLE_DEVICES": "4,5"}
    environ["XLA_FLAGS"] = " --xla_b=True  --xla_a=1"
    assert changes(state, environ=environ, arguments=("data", "steps=5", "--lr=0.1")) is None


def test_many_changes_fit_one_screen_and_hide_no_kind(state):
    packages = {f"nvidia-part{number}": "1" for number in range(60)}
    lines = changes(state, {"profile": "1"}, packages=packages, environ={"LD_LIBRARY_PATH": "/lib:\n" * 999})
    assert len(lines) == 15
    assert max(map(len, lines)) < 110
    assert lines[0] == "version torch: 2.12.0 -> not installed"
    assert "flag profile: not set -> 1" in lines
    assert lines[-1].endswith(" more")


def test_a_long_value_is_shown_where_it_differs(state):
    old, new = ({"LD_LIBRARY_PATH": "/usr/lib:" * 20 + f"/cuda-{version}"} for version in (12, 13))
    remember("job", take_snapshot(replace(GOOD, environ=old), {}, "digest"), "run-2", state)
    (line,) = changes(state, environ=new)
    assert "cuda-12 -> " in line
    assert line.endswith("cuda-13")


def test_secrets_reach_neither_the_disk_nor_the_finding(state, record):
    secrets = ["pw1", "hunter22", "in-the-url", "by-argument", "in-a-flag", "Zk3Lq9Xw2Rt7Vb5Nm8Ps4Dy6"]
    environ = {
        "DB_PASSWORD": secrets[0],
        "HF_TOKEN": secrets[1],
        "EXTRA": f"--fast --token {secrets[0]} host=db;password={secrets[0]}",
        "HEADER": f"x-{secrets[1]}",
        "DATABASE": f"postgres://me:{secrets[2]}@db",
        "NEURON_CC_FLAGS": f"--hub-token={secrets[4]}",
        "WEBHOOK": f"https://example.com/{secrets[5]}",
    }
    job = replace(GOOD, environ=environ, arguments=("--api-key", secrets[3]))
    shown = str(changes(state, environ=job.environ, arguments=job.arguments))
    remember("job", take_snapshot(job, {}, "digest"), "run-2", state)
    assert [secret for secret in secrets if secret in shown + record.read_text()] == []
    (line,) = changes(state, environ=environ | {"DB_PASSWORD": "pw2"}, arguments=job.arguments)
    assert line.startswith("variable DB_PASSWORD: <secret")


@pytest.mark.parametrize(
    "where",
    [
        lambda value: {"environ": {"ANYTHING": value}},
        lambda value: {"environ": {"NCCL_PLUGIN_LOGIN": value}},
        lambda value: {"environ": {"NEURON_CC_FLAGS": f"--licence={value}"}},
        lambda value: {"environ": {"XLA_FLAGS": f"stray {value}"}},
        lambda value: {"environ": {"NCCL_ALGO": value, "MYSQL_PWD": value}},
        lambda value: {"arguments": ("--login", value)},
        lambda value: {"arguments": (value,)},
        lambda value: {"arguments": ("--login", f"{value}=")},
        lambda value: {"arguments": (f"-p{value}",)},
        lambda value: {"arguments": ("--dataset", f"alice:{value}")},
        lambda value: {"arguments": ("--token", f"-{value}")},
        lambda value: {"arguments": (f"{value}A1b2C3d4E5f6G7h8==",)},
        lambda value: {"arguments": ("--dataset", f"https://example.com/{value}")},
        lambda value: {"flags": {"login": f'"{value}"'}},
    ],
)
def test_a_value_that_is_not_listed_is_compared_but_neither_kept_nor_shown(state, record, where):
    fields = where("swordfish")
    flags = fields.pop("flags", {})
    remember("job", take_snapshot(replace(GOOD, **fields), flags, "digest"), "run-2", state)
    assert changes(state, **where("swordfish")) is None
    shown = changes(state, **where("goldfish"))
    assert shown
    assert "fish" not in f"{shown}{record.read_text()}"


def test_each_record_has_its_own_salt(state, record):
    hashes = set()
    for _ in range(2):
        remember("job", take_snapshot(replace(GOOD, environ={"A": "swordfish"}), {}, ""), "run-2", state)
        hashes.add(json.loads(record.read_text())["snapshot"]["variables"]["A"])
    assert len(hashes) == 2


def test_a_value_is_no_change_when_only_its_secrecy_is_new(state):
    environ = {**GOOD.environ, "NCCL_ALGO": "NVLSTree"}
    known = {**environ, "CI_JOB_TOKEN": "NVLSTree"}
    for before, after in ((environ, known), (known, environ)):
        remember("job", take_snapshot(replace(GOOD, environ=before), {}, "digest"), "run-2", state)
        assert changes(state, environ=after) is None


@pytest.mark.parametrize(
    ("variables", "directory"),
    [
        (("RANKRUN_STATE_DIR", "XDG_STATE_HOME", "HOME"), "RANKRUN_STATE_DIR"),
        (("XDG_STATE_HOME", "HOME"), "XDG_STATE_HOME/rankrun"),
        (("HOME",), "HOME/.local/state/rankrun"),
    ],
)
def test_records_are_private_and_in_their_place(tmp_path, variables, directory):
    remember("job", SNAPSHOT, "run-1", {name: str(tmp_path / name) for name in variables})
    (path,) = tmp_path.rglob("*.json")
    assert path.parent == tmp_path / directory / "last-good"
    assert (path.stat().st_mode & 0o777, path.parent.stat().st_mode & 0o777) == (0o600, 0o700)


@pytest.mark.parametrize(
    "damage",
    [
        lambda document: "",
        lambda document: "[" * 100_000,
        lambda document: "[]",
        lambda document: json.dumps(document | {"format": 3}),
        lambda document: json.dumps(document | {"time": 1e99}),
        lambda document: json.dumps(document | {"time": None}),
        lambda document: json.dumps(document | {"snapshot": {}}),
        lambda document: json.dumps(document | {"snapshot": document["snapshot"] | {"sizes": {"nodes": 1}}}),
        lambda document: json.dumps(document | {"snapshot": document["snapshot"] | {"sizes": []}}),
    ],
)
def test_a_damaged_or_newer_record_is_no_history(state, record, damage):
    record.write_text(damage(json.loads(record.read_text())))
    assert changes(state, nnodes=2) is None


def test_a_directory_that_cannot_be_written_is_no_history(tmp_path, capfd):
    (tmp_path / "file").touch()
    state = {"RANKRUN_STATE_DIR": str(tmp_path / "file")}
    remember("job", SNAPSHOT, "run-1", state)
    assert changes(state, nnodes=2) is None
    assert capfd.readouterr() == ("", "")


def test_bytes_that_are_not_text_survive(state):
    environ = {"NAME\udcff": "\udcff"}
    remember("job", take_snapshot(replace(GOOD, environ=environ), {}, "digest"), "run-2", state)
    assert changes(state, environ=environ) is None
    assert str(changes(state)).encode()


def test_the_oldest_records_go_and_other_files_stay(state, record, monkeypatch):
    monkeypatch.setattr("rankrun.core.files.MAX_KEYED_FILES", 3)
    (record.parent / "notes.json").touch()
    for path in record.parent.iterdir():
        os.utime(path, (0, 0))
    for key in "abc":
        remember(key, SNAPSHOT, "run-2", state)
    assert not record.exists()
    assert len(list(record.parent.iterdir())) == 4


def test_readers_see_whole_records_while_others_write(state, record):
    def write_and_read(number):
        remember("job", SNAPSHOT, f"run-{number}", state)
        return changes(state, nnodes=2)

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(write_and_read, range(40)))
    assert list(record.parent.iterdir()) == [record]
