"""Released commands, options, abbreviations, environment variables, job files and Python names still work."""

import dataclasses
import functools
import inspect
import pkgutil
import re
import shutil

import pytest

from harness.released import RELEASED, released
from rankrun.cli.commands import COMMANDS
from rankrun.cli.dispatch import command_for
from rankrun.config.checks import preflight
from rankrun.config.options import Options
from rankrun.config.settings import Settings
from rankrun.core import report

OPTIONS = released("options.json")
PYTHON = released("python.json")


@pytest.fixture(autouse=True)
def in_an_empty_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def each_option(key):
    """Runs a test for each released option whose record has this key."""
    return pytest.mark.parametrize(
        "record", [each for each in OPTIONS if key in each], ids=lambda r: r["name"]
    )


@functools.cache
def command_named(name):
    return command_for([name])[0]


def parsed(command, *words):
    params = command.make_context("rankrun", list(words)).params
    return {key: value for key, value in params.items() if value}


def key_of(record):
    return record["name"].replace("-", "_")


def sample_of(record):
    return "true" if record.get("switch") else record["values"][0]


def test_commands():
    assert set(released("commands.txt")) <= set(COMMANDS)


@each_option("shortest")
def test_every_spelling_and_abbreviation_means_the_same_option(record):
    name = record["name"]
    for command_name, shortest in record["shortest"].items():
        command = command_named(command_name)
        prefixes = {name[:end] for end in range(len(shortest), len(name) + 1)}
        spellings = {f"--{each}" for prefix in prefixes for each in (prefix, prefix.replace("-", "_"))}
        shorts = {f"-{record['short']}"} if "short" in record else set()
        assert {command.option_for(spelling) for spelling in spellings | shorts} == {command.options[name]}
        for spelling in {f"--{shortest}", f"--{key_of(record)}", *shorts}:
            if record.get("switch"):
                assert parsed(command, spelling) == {key_of(record): True}
            else:
                assert parsed(command, spelling, "1", f"{spelling}=2") == {key_of(record): ("1", "2")}


@each_option("values")
def test_values_and_defaults(record):
    for command_name in record["shortest"]:
        option = command_named(command_name).options[record["name"]]
        values = [option.parse(text) for text in record["values"]]
        assert option.combine(values) == (values if record.get("many") else values[-1])
        assert option.default == record.get("default", option.default)


@each_option("variables")
def test_environment_variables(record, tmp_path):
    key, text = key_of(record), sample_of(record)
    (tmp_path / text).touch()  # for --config, which reads its file at once
    for variable in record["variables"]:
        settings = Settings({}, {variable: text})
        assert settings.source(Options.by_key(key)) == variable
        assert getattr(settings, key) == getattr(Settings({key: [text]}, {}), key)


def test_environment_variables_for_flags():
    (flag,) = Settings({}, {"RANKRUN_FLAG_STEPS": "3", "RANKRUN_GATE_STEPS": "0,2"}).flags()
    assert (flag.name, flag.value, flag.gate) == ("steps", 3, {0, 2})


@each_option("job_file")
def test_job_file_keys(record, scratch, monkeypatch):
    monkeypatch.chdir(scratch.folder)
    key, text = key_of(record), sample_of(record)
    value = text if record.get("switch") else f'"{text}"'
    for spelling in (record["name"], key):
        scratch.write("job.toml", f"{spelling} = {value}")
        settings = Settings({"config": ["job.toml"]}, {})
        assert settings.source(Options.by_key(key)) == f"job.toml:1: {spelling}"
        assert getattr(settings, key) == getattr(Settings({key: [text]}, {}), key)


def test_a_job_file_is_read_whole():
    shutil.copytree(RELEASED / "files", "job")
    settings = Settings({"config": ["job/job.toml"]}, {})
    assert (settings.job.script, settings.job.arguments) == ("job/train.py", ("--lr", "0.1"))
    assert (settings.nproc_per_node, settings.max_restarts, settings.strict) == (2, 3, True)
    assert settings.skip == [["memory"], ["script-differs"]]
    assert (settings.log_dir, settings.tee) == ("job/logs", Options.tee.parse("0:1,1:3"))
    assert settings.signals_to_handle == ("SIGTERM", "SIGUSR2")
    assert settings.duplicate_stdout_filters == ("loss, mean", "step")
    assert (settings.known_issues, settings.scan_knowledge) == (["job/issues.toml"], ["job/table.toml"])
    assert settings.scan_baseline == "job/baseline.json"
    assert [(flag.name, flag.value, flag.gate) for flag in settings.flags()] == [
        ("name", "7", None),
        ("profile", True, {1}),
        ("steps", 10, None),
        ("trace", True, {0, 1}),
    ]
    assert (settings.env, settings.notes) == ([("NCCL_DEBUG", "WARN")], [])


def test_the_names_that_skip_takes():
    names = released("skip.txt")
    assert preflight(Settings({"skip": names}, {}), 1, (), check_only=False).skip == set(names)


def test_exit_codes():
    codes = released("exit_codes.json")
    assert {name: getattr(report, name) for name in codes} == codes


def describe(parameter):
    default = [] if parameter.default is parameter.empty else [repr(parameter.default)]
    return [parameter.name, parameter.kind.name, *(re.sub(" at 0x.*", ">", text) for text in default)]


@pytest.mark.parametrize("name", PYTHON)
def test_python_names(name):
    module_name, _, attribute = name.rpartition(".")
    module, record = pkgutil.resolve_name(module_name), PYTHON[name]
    assert attribute in module.__all__
    value = getattr(module, attribute)
    if "parameters" in record:
        parameters = [describe(each) for each in inspect.signature(value).parameters.values()]
        assert [each for each in parameters if each in record["parameters"]] == record["parameters"]
        added = [each for each in parameters if each not in record["parameters"]]
        assert all(len(each) == 3 for each in added), "a new parameter needs a default"
    if "fields" in record:
        assert set(record["fields"]) <= {field.name for field in dataclasses.fields(value)}
    if "base" in record:
        assert record["base"] in [base.__name__ for base in value.__mro__]
    for each in record.get("attributes", ()):
        assert hasattr(value("a message"), each)
