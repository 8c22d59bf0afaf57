"""Resolves each option: the command line, then `RANKRUN_*` and `PET_*` variables, then the job file."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from rankrun.config import jobfile
from rankrun.config.jobfile import Given, JobFile, usage_error
from rankrun.config.options import BY_KEY, LAUNCH, TORCHRUN, Option, Typed
from rankrun.core import flags as flagset
from rankrun.core.flags import Flag
from rankrun.core.report import UsageError
from rankrun_preflight.redaction import Redactor, looks_secret, mask
from rankrun_preflight.spelling import nearest

_FROM_VARIABLES = [option for option in LAUNCH if option.key not in ("flag", "gate", "env")]
_NAMES_BY_PREFIX = {
    "PET_": {option.name for option in TORCHRUN},
    "RANKRUN_": {option.name for option in _FROM_VARIABLES},
}
_GATE_PREFIX = "RANKRUN_GATE_"


class Settings:
    """`notes` collects what the user should hear about options that have no effect."""

    def __init__(self, typed: Typed, environ: Mapping[str, str], config: str | None = None) -> None:
        """`config` is the job file's text, on a host that may not have the file."""
        self.environ = environ
        self.notes: list[str] = []
        self.typed = typed
        self.job = JobFile()
        if path := self["config"]:
            self.job = jobfile.load(path, config)
            self.notes += self.job.notes
        self._note_misspelt_variables()

    def __getitem__(self, key: str) -> Any:
        option, given = BY_KEY[key], self._given(key)
        if option.kind == "many":
            return [each.value for each in given]
        return given[-1].value if given else option.default

    def place(self, key: str) -> str | None:
        """Where an option was given, or None if it has its default."""
        given = self._given(key)
        return given[-1].place if given else None

    def places(self, key: str) -> list[str]:
        """For a "many" option, where each of its values was given."""
        return [given.place for given in self._given(key)]

    def error(self, key: str, problem: object) -> UsageError:
        return usage_error(self.place(key) or f"--{BY_KEY[key].name}", problem)

    def note_unused(self, key: str, reason: str) -> None:
        if place := self.place(key):
            self.notes.append(f"{place} has no effect: {reason}")

    def flags(self) -> tuple[Flag, ...]:
        """The job file fixes a flag's type; elsewhere it is inferred."""
        flags = dict(self.job.flags)
        for given in [*self._prefixed(flagset.VALUE_PREFIX, "flag"), *self._given("flag")]:
            name, text = given.value
            declared = self.job.flags.get(name)
            try:
                value = flagset.parse_value(text, declared.value if declared else None)
            except ValueError as error:
                problem = str(error).replace(repr(text), mask(text)) if looks_secret(name) else error
                raise usage_error(given.place, f"the job file declares {name}, so {problem}") from error
            flags[name] = replace(flags.get(name, Flag(name)), value=value)
            self._note_if_misspelt(name, given.place, self.job.flags)
        for given in [*self._prefixed(_GATE_PREFIX, "gate"), *self._given("gate")]:
            name, gate = given.value
            self._note_if_misspelt(name, given.place, flags)
            flags[name] = replace(flags.get(name, Flag(name)), gate=gate)
        return tuple(flags[name] for name in sorted(flags))

    def redactor(self, words: Sequence[str]) -> Redactor:
        """For a command line, in which the value of a secret variable or flag may stand."""
        given = {name: value for name, value in self["env"] if value}
        flags = {flag.name: str(flag.value) for flag in self.flags()}
        return Redactor({**self.environ, **given, **flags}, words)

    def _given(self, key: str) -> list[Given]:
        """From the weakest source to the strongest. Text that is overridden is not parsed."""
        option = BY_KEY[key]
        texts = [(self.environ[name], name) for name in _variables(option) if self.environ.get(name)]
        texts += [(text, f"--{option.name}") for text in self.typed.get(key, ())]
        texts = texts if option.kind == "many" else texts[-1:]
        return [*self.job.options.get(key, []), *(_parse(option, text, place) for text, place in texts)]

    def _prefixed(self, prefix: str, key: str) -> list[Given]:
        names = sorted(name for name in self.environ if name.startswith(prefix))
        return [
            _parse(BY_KEY[key], f"{name.removeprefix(prefix)}={self.environ[name]}", name) for name in names
        ]

    def _note_if_misspelt(self, name: str, place: str, declared: Mapping[str, Flag]) -> None:
        if name not in declared and (match := nearest(name, declared, cutoff=0.8)):
            self.notes.append(f"{place} declares a new flag {name}; did you mean {match}?")

    def _note_misspelt_variables(self) -> None:
        known = [name for option in _FROM_VARIABLES for name in _variables(option)]
        for name in sorted(self.environ.keys() - known):
            if name.startswith(("PET_", "RANKRUN_")) and (match := nearest(name, known, cutoff=0.9)):
                self.notes.append(f"{name} has no effect; did you mean {match}?")


def _variables(option: Option) -> list[str]:
    return [prefix + option.key.upper() for prefix, names in _NAMES_BY_PREFIX.items() if option.name in names]


def _parse(option: Option, text: str, place: str) -> Given:
    try:
        return Given(option.parse(text), place)
    except ValueError as error:
        raise usage_error(place, error) from error
