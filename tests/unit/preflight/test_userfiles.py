import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rankrun_preflight.userfiles import MAX_KEY_PARTS, UnreadableFileError, parse_toml

DOTS = "a." * 40
# Each looks like a deep key, or like the start of a string that would hide one.
DECOYS = [
    f"# {DOTS} '''",
    f"x = '{DOTS}\\'",
    f'x = "\\" {DOTS} #"',
    f'x = """\n{DOTS}b = 1\n\\""" """""',
    f"x = '''\n{DOTS}b = 1\n''''",
    f"x = [{'1.5, ' * 40}]",
    f"x = '{'a' * 2000}'",
]


@given(
    st.sampled_from(DECOYS),
    st.lists(st.sampled_from(["a", "1", '"b.c"', "'d'", '""']), min_size=MAX_KEY_PARTS - 2, max_size=20),
    st.sampled_from([".", " . "]),
    st.sampled_from(["{} = 1", "[{}]", "[[{}]]", "y = {{ {} = 1 }}"]),
)
def test_a_key_is_refused_just_when_it_is_too_deep(decoy, parts, dot, form):
    text = f"{decoy}\n{form.format(dot.join(parts))}\n"
    if len(parts) <= MAX_KEY_PARTS:
        assert parse_toml(text, "f.toml")
    else:
        line = decoy.count("\n") + 2
        with pytest.raises(UnreadableFileError, match=f"f.toml:{line}: .* limit of 16 parts"):
            parse_toml(text, "f.toml")


@given(st.lists(st.sampled_from([DOTS, '"', "'", "\\", "#", "\n", "=", " "])).map("".join))
def test_the_content_of_a_string_meets_no_limit(value):
    assert parse_toml(f"x = {json.dumps(value)}", "f.toml") == {"x": value}
