import contextlib
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rankrun import flags
from rankrun.core.flags import Flag, parse_value, variables_for


@pytest.fixture
def deliver(monkeypatch):
    def deliver(*declared, rank=0):
        for name, value in variables_for(declared, rank).items():
            monkeypatch.setenv(name, value)

    return deliver


def test_defaults_without_the_launcher():
    assert (flags.get("fast"), flags.get("steps", 3), flags.here("profile")) == (None, 3, False)
    with flags.gated("profile", pytest.fail) as value:
        assert value is None


def test_a_misspelt_name_suggests_the_right_one(deliver, capsys):
    deliver(Flag("profile"))
    with pytest.raises(flags.UnknownFlagError, match="did you mean 'profile'"):
        flags.get("profle")
    assert flags.get("profiel", 1) == 1
    assert "did you mean 'profile'" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["unrelated", "use_v2"])
def test_another_name_is_no_misspelling(deliver, name):
    deliver(Flag("use_v1"))
    assert flags.get(name) is None


@pytest.mark.parametrize(("value", "rank", "entered"), [(True, 1, True), (True, 0, False), (False, 1, False)])
def test_the_context_is_entered_only_inside_the_gate(deliver, value, rank, entered):
    deliver(Flag("profile", value, frozenset({1})), rank=rank)
    with flags.gated("profile", lambda: contextlib.nullcontext("trace")) as context:
        assert context == ("trace" if entered else None)
    assert flags.get("profile") is value


@given(
    st.booleans() | st.integers(-(10**30), 10**30) | st.floats(-1e90, 1e90).filter(lambda x: abs(x) > 1e-90)
)
def test_a_value_keeps_its_type_through_text(value):
    parsed = parse_value(json.dumps(value))
    assert (parsed, type(parsed)) == (value, type(value))


@pytest.mark.parametrize("text", ["007", "1_000", "nan", "1e999", "no", "1.2.3", ""])
def test_what_only_resembles_a_number_stays_text(text):
    assert parse_value(text) == text
