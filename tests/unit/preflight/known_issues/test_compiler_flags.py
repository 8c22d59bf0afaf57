"""The three variables are read as their compilers read them, and only real contradictions are reported."""

import shlex

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rankrun.runtimes import RUNTIMES
from rankrun_preflight.compiler_flags import LIBTPU, NEURON, VARIABLES, XLA, read_flags
from rankrun_preflight.known_issues.catalogue import Catalogue
from rankrun_preflight.known_issues.check import check_known_issues
from rankrun_preflight.known_issues.facts import Job


def findings(environ, **fields):
    return check_known_issues(Job(environ=environ, **fields), Catalogue()).findings


@pytest.mark.parametrize(
    ("variable", "text", "flags"),
    [
        (
            XLA,
            ' --a=1\n\t--b --c="x \\" y" --d=\'p\\ q\' --e=',
            {"a": "1", "b": "true", "c": 'x " y', "d": "p\\ q", "e": ""},
        ),
        (XLA, "--xla_disable_hlo_passes=a --xla_disable_hlo_passes=b", {"xla_disable_hlo_passes": "a,b"}),
        (
            LIBTPU,
            "--noxla_a --xla_b=yes --xla_c 4 --notes",
            {"xla_a": "false", "xla_b": "true", "xla_c": "4", "notes": "true"},
        ),
        (
            NEURON,
            "--model-type transformer -O1 -lnc 2",
            {"model-type": "transformer", "optlevel": "1", "logical-nc-config": "2"},
        ),
        (
            NEURON,
            "--cache_dir=/c --lnc=1 --retry",
            {"cache-dir": "/c", "logical-nc-config": "1", "retry": "true"},
        ),
        (
            NEURON,
            "--x-options '--a=1 --b' --y-options='--c --d'",
            {"x-options": "--a=1 --b", "y-options": "--c --d"},
        ),
        (NEURON, "--a=1 \\\n --b -1", {"a": "1", "b": "-1"}),
        (NEURON, "--enable-x --internal-y='--c --d'", {"enable-x": "true", "internal-y": "--c --d"}),
    ],
)
def test_flags_are_read(variable, text, flags):
    read = read_flags(variable, {variable: text})
    assert (read.final(), read.faults) == (flags, ())


@pytest.mark.parametrize(
    ("environ", "words"),
    [
        ({XLA: "--xla_a=1 --xla_a=2 --xla_a=1"}, "--xla_a to 1 and to 2; the last one counts (1)"),
        ({XLA: "--xla_a --xla_a=False"}, "to true and to False"),
        ({LIBTPU: "--xla_a --noxla_a"}, "to true and to false"),
        ({NEURON: "-O1 --optlevel 2"}, "--optlevel to 1 and to 2"),
        ({NEURON: "--auto-cast all --auto-cast=none"}, "the last one counts (none)"),
        ({NEURON: "--enable-x --disable-x"}, "both --enable-x and --disable-x"),
        ({XLA: "--xla_a=true", LIBTPU: "--xla_a=false"}, "true in XLA_FLAGS but false in LIBTPU_INIT_ARGS"),
    ],
)
def test_conflicts(environ, words):
    (finding,) = findings(environ)
    assert (finding.code, finding.severity) == ("compiler-flags-conflict", "warning")
    assert words in finding.message


@pytest.mark.parametrize(
    ("environ", "words"),
    [
        ({XLA: "xla_a=1"}, "for a file"),
        ({XLA: "\u2014xla_a=1"}, "for a file"),
        ({XLA: "--xla_a 2"}, '"2", which is not a flag'),
        ({XLA: "--xla_a=1 \\\n --xla_a=2"}, "ignores all that follows"),
        ({XLA: "--xla_a='1 --xla_b"}, "unclosed quote"),
        ({XLA: "-xla_a=1"}, "two dashes"),
        ({XLA: "--noxla_a"}, "--xla_a=false"),
        ({XLA: "--xla_a=1,--xla_b=2"}, "lacks a space"),
        ({LIBTPU: "--xla_a=1--xla_b=2"}, "lacks a space"),
        ({LIBTPU: "--xla_a xla_b=2"}, "not a flag"),
        ({NEURON: "--retry \u2014target=trn1"}, "not a flag"),
        ({NEURON: "--a='b"}, "unclosed quote"),
    ],
)
def test_malformed_text(environ, words):
    (finding,) = findings(environ)
    assert (finding.code, finding.severity) == ("compiler-flags-malformed", "warning")
    assert words in finding.message


@pytest.mark.parametrize(
    "environ",
    [
        {XLA: "", LIBTPU: " ", NEURON: "\n"},
        {XLA: "--xla_a --xla_a=true --xla_a=True --xla_a=1 --xla_a='1'", LIBTPU: "--xla_a=yes"},
        {XLA: "--xla_gpu_enable_command_buffer=FUSION --xla_gpu_enable_command_buffer=+CUDNN"},
        {NEURON: "--tensorizer-options='--a' --tensorizer-options='--b'"},
        {
            NEURON: "--lnc 2 --logical-nc-config=2",
            "NEURON_LOGICAL_NC_CONFIG": "2",
            "NEURON_RT_VIRTUAL_CORE_SIZE": "2",
        },
    ],
)
def test_healthy_flags(environ):
    assert findings(environ) == ()


def test_blank_xla_flags_abort_jax_only():
    jax, xla = (RUNTIMES[name].parses_xla_flags_as_given for name in ("jax", "xla"))
    assert "only spaces" in findings({XLA: " "}, parses_xla_flags_as_given=jax)[0].message
    assert findings({XLA: " "}, parses_xla_flags_as_given=xla) == ()


def test_libtpu_is_not_compared_on_a_gpu_host():
    assert findings({XLA: "--xla_a=1", LIBTPU: "--xla_a=2"}, device="nvidia") == ()


def test_xla_flags_may_name_a_file(tmp_path):
    (tmp_path / "flags").write_bytes(b"--xla_a=1\r\n--xla_a=2\r\n")
    assert "to 1 and to 2" in findings({XLA: str(tmp_path / "flags")})[0].message


@pytest.mark.parametrize("variable", ["NEURON_LOGICAL_NC_CONFIG", "NEURON_RT_VIRTUAL_CORE_SIZE"])
def test_logical_cores_must_agree(variable):
    (finding,) = findings({NEURON: "--lnc=1", variable: "2"})
    assert finding.code == "neuron-lnc-mismatch"
    assert f"{variable} is 2" in finding.message


@pytest.mark.parametrize(
    ("target", "family", "differs"),
    [
        ("trn1", "trn2", True),
        ("trn2", "inf2", True),
        ("trn1", "inf2", False),
        ("trn1n", "trn1", False),
        ("trn2", "", False),
    ],
)
def test_the_target_is_compared_by_its_neuroncores(target, family, differs):
    codes = [finding.code for finding in findings({NEURON: f"--target {target}"}, family=family)]
    assert codes == ["neuron-target-mismatch"] * differs


def test_secrets_in_flags_are_masked():
    environ = {NEURON: "--hub-token=abc --hub-token=def --a=hunter22 --a=b", "DB_PASSWORD": "hunter22"}
    message = findings(environ)[0].message
    assert not any(secret in message for secret in ("abc", "def", "hunter22"))


NAMES = st.text("abc_", min_size=1, max_size=4).map("xla_{}z".format)
FLAGS = st.dictionaries(NAMES, st.text("ab /=,'\"\\$", max_size=8), min_size=1, max_size=6)


def written(variable, name, value):
    if variable == XLA:
        return '--{}="{}"'.format(name, value.replace("\\", "\\\\").replace('"', '\\"'))
    return f"--{name}={shlex.quote(value)}"


@given(st.sampled_from(VARIABLES), FLAGS, st.randoms(), st.sampled_from([" ", "\n", " \t "]))
def test_any_order_spacing_and_repetition_reads_the_same(variable, flags, random, space):
    words = [written(variable, name, value) for name, value in flags.items()] * 2
    random.shuffle(words)
    environ = {variable: space + space.join(words)}
    assert {
        name.replace("-", "_"): value for name, value in read_flags(variable, environ).final().items()
    } == flags
    assert findings(environ) == ()


@given(st.sampled_from(VARIABLES), FLAGS)
def test_a_second_value_is_always_found(variable, flags):
    pairs = [*flags.items(), (min(flags), "other")]
    environ = {variable: " ".join(written(variable, *pair) for pair in pairs)}
    assert [finding.code for finding in findings(environ)] == ["compiler-flags-conflict"]


@given(st.dictionaries(st.sampled_from(VARIABLES), st.text() | st.text("-=\"'\\ \nxla_noO1")))
def test_no_text_raises_or_refuses(environ):
    assert all(finding.severity == "warning" for finding in findings(environ))
