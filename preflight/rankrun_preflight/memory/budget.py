"""The memory check's answer, as a check result, as text and as JSON."""

from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any

from rankrun_preflight.memory import text
from rankrun_preflight.memory.presets import PRESETS

from ..findings import CheckResult
from ..spelling import did_you_mean
from .advice import Suggestion, largest_batch, smallest_changes
from .description import Description
from .fit import Fit, Verdict
from .layout import LayoutError, validate_layout, validate_values
from .terms import Terms

CHECK = "memory"
# What `given` always holds in the JSON: a degree of 1, or null, stands for an option that was left out.
_ALWAYS_LISTED: dict[str, Any] = {"tp": 1, "pp": 1, "cp": 1} | dict.fromkeys(
    ("micro_batch", "seq_len", "zero", "precision", "optimizer", "activation_checkpointing")
)


@dataclass(frozen=True)
class Budget:
    fit: Fit

    @property
    def counted(self) -> bool:
        return self.fit.job.model.parameters > 0

    @property
    def verdict(self) -> Verdict:
        return self.fit.verdict if self.counted else "uncertain"

    @cached_property
    def suggestions(self) -> list[Suggestion]:
        return smallest_changes(self.fit) if self.fit.peaks and not self.fit.comfortable else []

    @cached_property
    def largest_batch(self) -> int | None:
        """That fits with the other settings as they are; None if activations cannot be counted."""
        return largest_batch(self.fit, lambda other: other.comfortable) if self.fit.peaks else None

    def check(self) -> CheckResult:
        fit, model = self.fit, self.fit.job.model
        if not self.counted:
            return CheckResult.unchecked(CHECK, model.caveat)
        if not fit.peaks and not fit.impossible and fit.worst.expected <= fit.usable_bytes:
            return CheckResult.unchecked(
                CHECK, f"{text.note(fit)}; {model.caveat or 'only weights are counted'}"
            )
        findings = [] if fit.comfortable else [text.finding(fit, self.suggestions)]
        return CheckResult.of(CHECK, findings, text.note(fit))

    def text(self, fill: str = "#", strict: bool = False) -> str:
        """The tables, then the verdict. A finding's details would only repeat the tables."""
        result = self.check().strict() if strict else self.check()
        if result.findings:
            (finding,) = result.findings
            ending = replace(finding, message=finding.message.partition("\n")[0]).render()
        elif result.status == "pass":
            batch = self.largest_batch
            ending = f"memory pass: it fits, at {result.note}; the largest micro-batch is {batch}"
        else:
            ending = f"memory unchecked: {result.note}"
        return f"{text.breakdown(self.fit, fill)}\n\n{ending}" if self.counted else ending

    def to_json(self) -> dict[str, Any]:
        fit, job = self.fit, self.fit.job
        known = {"model": job.model.file, "device": asdict(job.device), "verdict": self.verdict}
        unchecked = {} if fit.peaks else {"unchecked": job.model.caveat}
        if not self.counted:
            return known | unchecked
        return {
            **known,
            **unchecked,
            "parameters": job.model.parameters,
            "parameters_exact": job.model.exact,
            "parameters_per_core": fit.parameters_on_core,
            "text_part_only": job.model.shape is not None and not job.model.exact,
            "preset": job.framework.name or None,
            "given": {"world_size": job.usual.settings.world_size, **_ALWAYS_LISTED, **job.given},
            "read_from": job.read_from,
            "phases": [asdict(phase) | {"terms": phase.terms._asdict()} for phase in fit.phases],
            "at_least": {
                "settings": asdict(job.favourable.settings),
                "bytes": _each_at_most(*fit.least.values()),
            },
            "expected": {
                "settings": asdict(job.usual.settings),
                "bytes": _each_at_most(*(phase.terms for phase in fit.phases)),
            },
            "largest_micro_batch": self.largest_batch,
            "suggestions": [
                {
                    "options": s.options,
                    "expected": s.fit.worst.expected,
                    "largest_micro_batch": s.largest_batch,
                }
                for s in self.suggestions
            ],
        }


def assess(job: Description, pads_heads: bool = False) -> Budget:
    """Raises LayoutError if the settings describe no possible job."""
    if job.preset and job.preset not in PRESETS:
        hint = did_you_mean(job.preset, list(PRESETS))
        raise LayoutError(f"--preset must be one of {', '.join(PRESETS)}, not {job.preset}{hint}")
    validate_values(job.given)
    validate_layout(job.usual.settings, job.model.shape, pads_heads or job.device.kind == "neuron")
    return Budget(Fit(job))


def _each_at_most(*moments: Terms) -> dict[str, int]:
    """The terms do not all peak at once, so `peak` is less than their sum."""
    largest = Terms(*(max(sizes) for sizes in zip(*moments, strict=True)))
    return largest._asdict() | {"peak": max(terms.total for terms in moments)}
