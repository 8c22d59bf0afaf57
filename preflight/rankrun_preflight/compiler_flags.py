"""Parses XLA_FLAGS, LIBTPU_INIT_ARGS and NEURON_CC_FLAGS, each in the way that its compiler does."""

import os
import re
import shlex
from collections.abc import Mapping
from typing import NamedTuple

from rankrun_preflight.userfiles import UnreadableFileError, read_text

XLA, LIBTPU, NEURON = VARIABLES = ("XLA_FLAGS", "LIBTPU_INIT_ARGS", "NEURON_CC_FLAGS")

_XLA_SPACE = " \t\r\n"
_XLA_WORD = re.compile(
    r"""(?P<name>-[A-Za-z0-9_-]*)=(?:"(?P<double>(?:\\.|[^"\\])*)"|'(?P<single>[^']*)'|(?P<open>["'].*))"""
    r"|[^ \t\r\n]+",
    re.DOTALL,
)
_NEURON_ALIASES = {"lnc": "logical-nc-config", "O": "optlevel"}
# Each use of one of these flags adds to a list, where another flag's would replace the earlier value.
_REPEATABLE = re.compile(
    r"xla_(disable_hlo_passes|enable_hlo_passes_only|backend_extra_options|fuel)"
    r"|xla_gpu_(ptx_file|llvm_ir_file)|vmodule|undefok|flagfile"
    r"|internal-.*|.*-options"
)
_TRUTHS = {"true": "1", "false": "0"}
_ABSEIL_TRUTHS = {"t": "true", "y": "true", "yes": "true", "f": "false", "n": "false", "no": "false"}


class Flag(NamedTuple):
    """One flag. `name` is normalised and has no leading dashes. A switch has the value "true" or "false"."""

    name: str
    value: str


class Flags(NamedTuple):
    """The flags in one environment variable. Each of the `faults` is a sentence to follow its name."""

    given: tuple[Flag, ...] = ()
    faults: tuple[str, ...] = ()

    def final(self) -> dict[str, str]:
        """The last value of each flag, or all values of a repeatable one."""
        values: dict[str, str] = {}
        for flag in self.given:
            collects = flag.name in values and is_repeatable(*flag)
            values[flag.name] = f"{values[flag.name]},{flag.value}" if collects else flag.value
        return values


def read_flags(variable: str, environ: Mapping[str, str]) -> Flags:
    text = environ.get(variable, "")
    if not text.strip():
        return Flags()
    return _read_xla(text) if variable == XLA else _read_command_line(text, variable)


def flag_name(variable: str, written: str) -> str:
    name = written.lstrip("-")
    return _NEURON_ALIASES.get(name, name.replace("_", "-")) if variable == NEURON else name


def canonical(value: str) -> str:
    """Normalises a value, so that true, True and 1 compare equal, as do 8 and 08."""
    folded = _TRUTHS.get(value.lower(), value)
    return re.sub(r"^\+?0*(?=[0-9]+$)", "", folded)


def is_repeatable(name: str, value: str) -> bool:
    # XLA's lists of choices take +NAME and -NAME to edit what an earlier use has set.
    return bool(_REPEATABLE.fullmatch(name) or re.match(r"[-+][A-Z]", value))


def _read_xla(text: str) -> Flags:
    if not text.lstrip(_XLA_SPACE).startswith("-"):
        if not os.path.exists(text):
            fault = f"does not begin with --, so XLA takes {_quoted(text)} for a file, and aborts"
            return Flags((), (fault,))
        try:
            text = read_text(text) if os.path.isfile(text) else ""
        except UnreadableFileError:
            return Flags()
    given, faults = [], []
    for word in _XLA_WORD.finditer(text):
        if not word[0].startswith("-"):
            faults.append(f"contains {_quoted(word[0])}, which is not a flag; XLA ignores all that follows")
            break
        name, equals, value = word[0].partition("=")
        if word["open"]:
            value = word["open"][1:]
        elif word["name"]:
            value = word["single"] or re.sub(r"(?s)\\(.)", r"\1", word["double"] or "")
        if fault := _xla_fault(word, name):
            faults.append(fault)
        given.append(Flag(flag_name(XLA, name), value if equals else "true"))
    return Flags(tuple(given), tuple(faults))


def _xla_fault(word: re.Match[str], name: str) -> str:
    if word["open"]:
        return f"has an unclosed quote, which makes all that follows the value of {name}"
    if not re.match(r"--[A-Za-z]", name):
        return f"contains {_quoted(name)}, on which XLA aborts; a flag begins with two dashes"
    if name.startswith("--noxla_"):
        return f"contains {name}, on which XLA aborts; it knows only --{name[4:]}=false"
    if not word["name"] and "--xla_" in word[0][2:]:
        return f"lacks a space between the flags in {_quoted(word[0])}"
    return ""


def _read_command_line(text: str, variable: str) -> Flags:
    try:
        words = shlex.split(text)
    except ValueError:
        return Flags((), ("has an unclosed quote, or ends in a backslash",))
    given: list[Flag] = []
    faults = []
    awaits_value = False
    for word in filter(str.strip, words):
        name, equals, value = word.partition("=")
        # Options for a part of the compiler are passed as one quoted word, which begins with a dash too.
        is_value = awaits_value and given[-1].name.endswith("-options")
        if re.fullmatch(r"--?[A-Za-z_]\S*", name) and not is_value:
            given.append(_flag(variable, name, value if equals else None))
            awaits_value = not equals and given[-1].value == "true"
            if variable == LIBTPU and "--xla_" in word[2:]:
                faults.append(f"lacks a space between the flags in {_quoted(word)}")
        elif awaits_value and not re.match(r"[\u2010-\u2015\u2212]|xla_\w+=", word):
            given[-1] = _flag(variable, given[-1].name, word)
            awaits_value = False
        else:
            faults.append(f"contains {_quoted(word)}, which is not a flag")
    return Flags(tuple(given), tuple(faults))


def _flag(variable: str, written: str, value: str | None) -> Flag:
    name = flag_name(variable, written)
    if variable == LIBTPU and value is not None:
        return Flag(name, _ABSEIL_TRUTHS.get(value.lower(), value))
    if variable == LIBTPU and re.match(r"no(xla|tpu|deepsea|megascale|enable)_", name):
        return Flag(name[2:], "false")
    if variable == NEURON and (joined := re.fullmatch(r"(O|lnc)([0-9])", name)):
        return Flag(_NEURON_ALIASES[joined[1]], joined[2])
    return Flag(name, "true" if value is None else value)


def _quoted(text: str) -> str:
    # The text is never shortened, since only a whole secret can be recognised and masked.
    return f'"{text}"'
