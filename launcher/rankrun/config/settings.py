"""Resolves options from their sources: the command line, then environment variables, then the job file."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from rankrun.config import jobfile
from rankrun.config.jobfile import RECEIVER_OPTIONS, Given, JobFile
from rankrun.config.options import LAUNCH, Option, Options, RawOptions
from rankrun.config.values import parse_given, usage_error
from rankrun.core.flags import VALUE_PREFIX, Flag, parse_value
from rankrun.core.report import UsageError
from rankrun_preflight.redaction import Redactor, add_secret_url, looks_secret, mask
from rankrun_preflight.spelling import nearest

_T = TypeVar("_T")
_GATE_PREFIX = "RANKRUN_GATE_"


class Settings(Options):
    """The value of each option, as an attribute. Reading one raises `UsageError` if its value is invalid.

    `notes` collects messages for the user about options that have no effect. `raw` and `environ` are passed
    on to other hosts and to the ranks, so they lack the `RECEIVER_OPTIONS`.
    """

    def __init__(self, raw: RawOptions, environ: Mapping[str, str], sent_job: str | None = None) -> None:
        """`sent_job` is a driver's `JobFile.for_hosts`, since this host may not have the file itself."""
        kept_here = {option.key for option in RECEIVER_OPTIONS}
        super().__init__({key: texts for key, texts in raw.items() if key not in kept_here})
        self._typed = raw
        self.environ = self._variables = environ
        self.notes: list[str] = []
        self.job = JobFile()
        if path := self.config:
            self.job = jobfile.load(path, sent_job)
            self.notes += self.job.notes
        self._note_misspelt_variables()
        self._keep_receivers_private()

    def value_of(self, option: Option[_T]) -> _T:
        return option.combine([given.value for given in self._given(option)])

    def is_set(self, *options: Option[Any]) -> bool:
        """Whether the user has set any of these options, even if to its default value."""
        return any(self._given(option) for option in options)

    def source(self, option: Option[Any]) -> str | None:
        """Says where an option was set, such as `--nnodes` or `PET_NNODES`. None if it has its default."""
        sources = self.sources(option)
        return sources[-1] if sources else None

    def sources(self, option: Option[Any]) -> list[str]:
        """Says where each value of a "many" option was set."""
        return [given.source for given in self._given(option)]

    def error(self, option: Option[Any], problem: object) -> UsageError:
        """Returns an error that names the option as the user set it."""
        return usage_error(self.source(option) or f"--{option.name}", problem)

    def note_unused(self, option: Option[Any], reason: str) -> None:
        """Notes that an option has no effect, if the user has set it."""
        if source := self.source(option):
            self.notes.append(f"{source} has no effect: {reason}")

    def require_writable(self, option: Option[Any], directory: str) -> None:
        """Raises `UsageError` if the directory could not be created or written to. It creates nothing."""
        existing = os.path.abspath(directory)
        while not os.path.lexists(existing):
            existing = os.path.dirname(existing)
        if not os.path.isdir(existing):
            raise self.error(option, f"{existing} is not a directory")
        if not os.access(existing, os.W_OK | os.X_OK):
            raise self.error(option, f"cannot write in {existing}")

    def flags(self) -> tuple[Flag, ...]:
        """Returns the feature flags. A flag has the type that the job file gives it, or else its text's."""
        flags = dict(self.job.flags)
        for given in [*self._prefixed(VALUE_PREFIX, Options.flag), *self._given(Options.flag)]:
            name, text = given.value
            declared = self.job.flags.get(name)
            try:
                value = parse_value(text, declared.value if declared else None)
            except ValueError as error:
                problem = str(error).replace(repr(text), mask(text)) if looks_secret(name) else error
                raise usage_error(given.source, f"the job file sets the type of {name}: {problem}") from error
            flags[name] = replace(flags.get(name, Flag(name)), value=value)
            self._note_if_misspelt(name, given.source, self.job.flags)
        for given in [*self._prefixed(_GATE_PREFIX, Options.gate), *self._given(Options.gate)]:
            name, gate = given.value
            self._note_if_misspelt(name, given.source, flags)
            flags[name] = replace(flags.get(name, Flag(name)), gate=gate)
        return tuple(flags[name] for name in sorted(flags))

    def redactor(self, words: Sequence[str]) -> Redactor:
        """Returns a redactor for a command line, which may repeat the value of a secret variable or flag."""
        variables = {name: value for name, value in self.env if value}
        flags = {flag.name: str(flag.value) for flag in self.flags()}
        return Redactor({**self.environ, **variables, **flags}, words)

    def _keep_receivers_private(self) -> None:
        """Takes the receivers' variables out of `environ`, unless `--env` names them, and masks the URL."""
        webhook = Options.webhook
        urls = [given.value for given in self.job.options.get(webhook.key, [])]
        urls += [*self._typed.get(webhook.key, ()), *filter(None, map(self.environ.get, webhook.variables))]
        for url in urls:
            add_secret_url(url)
        if names := {name for each in RECEIVER_OPTIONS for name in each.variables} & self.environ.keys():
            names -= {name for name, _ in self.env}
            self.environ = {name: value for name, value in self.environ.items() if name not in names}

    def _given(self, option: Option[Any]) -> list[Given]:
        """Returns an option's values, from the weakest source to the strongest."""
        texts = [(self._variables[name], name) for name in option.variables if self._variables.get(name)]
        texts += [(text, f"--{option.name}") for text in self._typed.get(option.key, ())]
        if option.kind != "many":  # text that is overridden is not parsed, so it cannot cause an error
            texts = texts[-1:]
        return [*self.job.options.get(option.key, []), *(_parse(option, *each) for each in texts)]

    def _prefixed(self, prefix: str, option: Option[Any]) -> list[Given]:
        """Reads each environment variable PREFIX_NAME=VALUE as if it were `--option NAME=VALUE`."""
        names = sorted(name for name in self.environ if name.startswith(prefix))
        return [_parse(option, f"{name.removeprefix(prefix)}={self.environ[name]}", name) for name in names]

    def _note_if_misspelt(self, name: str, source: str, declared: Mapping[str, Flag]) -> None:
        if name not in declared and (match := nearest(name, declared, cutoff=0.8)):
            self.notes.append(f"{source} declares a new flag {name}; did you mean {match}?")

    def _note_misspelt_variables(self) -> None:
        known = [name for option in LAUNCH for name in option.variables]
        for name in sorted(self.environ.keys() - known):
            if name.startswith(("PET_", "RANKRUN_")) and (match := nearest(name, known, cutoff=0.9)):
                self.notes.append(f"{name} has no effect; did you mean {match}?")


def _parse(option: Option[Any], text: str, source: str) -> Given:
    return Given(parse_given(option.parse, text, source), source)
