import contextlib

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from rankrun.config.options import Options
from rankrun.core.flags import Flag
from rankrun.core.report import UsageError

# Format 1, which every later release must read.
CLEAN = """\
format = 1
script = "train.py"
args = ["--lr", 0.1, "é"]
nproc-per-node = 4
max_restarts = 2
skip = ["memory"]
strict = true

[flags]
steps = 10
profile = { value = true, ranks = "0,2-3" }

[env]
NCCL_DEBUG = "WARN"
"""


def test_every_part_is_read(plan_of):
    plan = plan_of("", CLEAN)
    assert (plan.command.target, plan.command.arguments) == ("train.py", ("--lr", "0.1", "é"))
    assert (plan.nproc, plan.supervision.max_restarts, plan.preflight.strict) == (4, 2, True)
    assert plan.preflight.skip == {"memory"}
    assert plan.flags == (Flag("profile", True, frozenset({0, 2, 3})), Flag("steps", 10))
    assert plan.environment["NCCL_DEBUG"] == "WARN"


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n").encode(),
        CLEAN.replace("\n", "\r").encode(),
        CLEAN.replace("\n", "  # why\n\n \t").encode(),
        CLEAN.rstrip().encode(),
    ],
)
def test_files_as_people_save_them(plan_of, saved):
    assert plan_of("--rdzv-id a", saved) == plan_of("--rdzv-id a", CLEAN)


def test_paths_are_relative_to_the_file(plan_of, tmp_path):
    (tmp_path / "jobs").mkdir()
    (tmp_path / "jobs/a.toml").write_text('script = "train.py"\nlog-dir = "logs"')
    plan = plan_of("--config jobs/a.toml")
    assert (plan.command.target, plan.output.log_dir) == ("jobs/train.py", "jobs/logs")


def test_a_script_on_the_command_line_replaces_script_and_args(plan_of):
    command = plan_of("other.py", CLEAN).command
    assert (command.target, command.arguments) == ("other.py", ())


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("\n\nnproc-per-nod = 2", ["job.toml:3", "nproc-per-nod", "did you mean nproc-per-node?"]),
        ("nnodes = 'two'", ["job.toml:1: nnodes", "whole number"]),
        ("strict = 1", ["strict", "true or false"]),
        ("nnodes = true", ["nnodes", "expected a number or text, not true"]),
        ("max-restarts = 1\nmax_restarts = 2", ["job.toml:2", "twice"]),
        ("args = '--lr 1'", ["args", "a list"]),
        ("[flag]\na = 1", ["did you mean flags?"]),
        ("[flags]\na = 1\nb = { rank = 0 }", ["job.toml:3: flags.b", "did you mean ranks?"]),
        ("[flags]\na = [1]", ["flags.a", "expected text"]),
        ("[flags]\na = nan", ["flags.a", "finite"]),
        ("[flags]\na-b = 1\nA_b = 2", ["declared twice"]),
        ('[env]\nA = "\\u0000"', ["env.A", "NUL"]),
        ("a = 1\nscript = train.py", ["job.toml:2: script", "not valid TOML"]),
        ("nnodes =\u00a02", ["job.toml:1: nnodes", "no-break space"]),
        ("future = 1\nformat = 2", ["reads format 1, not 2"]),
        ("args = " + "[" * 5000, ["nested too deeply"]),
        ("#" * (2 << 20), ["limit of 1024 KiB"]),
        ("\n" + "a." * 200_000 + "b = 1", ["job.toml:2", "limit of 16 parts"]),
        ("format = 0x" + "f" * 5000, ["job.toml:1", "limit of 1,024 characters"]),
        (f"nnodes = '{'1' * 9000}'", ["nnodes", "limit of 8,192 characters"]),
        (f"args = ['{'a' * 200_000}']", ["args", "limit of 128 KiB"]),
        (f"skip = {['scan'] * 300}", ["skip", "limit of 256 values"]),
        ("[env]\n" + "".join(f"A{n} = 1\n" for n in range(5000)), ["env", "limit of 4,096 entries"]),
        (
            "[flags]\n" + "".join(f"{n}.ranks = '0-1048575'\n" for n in "abc"),
            ["job.toml:4", "2,097,152 ranks"],
        ),
        (b"\nrole = '\xe9'", ["job.toml:2", "UTF-8"]),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_bad_file_is_explained(plan_of, text, words):
    with pytest.raises(UsageError) as error:
        plan_of("x.py", text)
    assert all(word in str(error.value) for word in words), error.value


@pytest.mark.parametrize(
    ("line", "text"),
    [
        ("", "[env]\nHF_TOKEN: swordfish"),
        ("", "args = [\n'--token' 'swordfish',\n]"),
        ("", "rdzv-endpoint = 'redis://:swordfish@db/0'"),
        ("--rdzv-endpoint redis://:swordfish@db/0", ""),
        ("--flag api_key=swordfish", "[flags]\napi_key = 1"),
    ],
)
def test_a_mistake_is_explained_without_its_secret(plan_of, line, text):
    with pytest.raises(UsageError) as error:
        plan_of(f"{line} x.py", text)
    assert "swordfish" not in str(error.value)


VALUES = ["1", "-1", "1.5", "true", '""', '"a"', '"0:1"', "[]", "[1, [2]]", "{ a = 1 }", "1979-05-27", "inf"]
OPTION_KEYS = {option.key for option in Options.all()} - {"nproc_per_node"}
KEYS = sorted({*OPTION_KEYS, "script", "args", "flags", "flags.a", "flags.a.ranks", "env.A"})


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=400)
@given(st.dictionaries(st.sampled_from(KEYS), st.sampled_from(VALUES), max_size=2))
def test_any_file_gives_a_plan_or_a_usage_error(plan_of, entries):
    with contextlib.suppress(UsageError):
        assert plan_of("x.py", "\n".join(f"{key} = {value}" for key, value in entries.items())).nproc == 1
