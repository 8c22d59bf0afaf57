"""The memory check's answer, as a check result, as text and as JSON."""

from dataclasses import asdict, dataclass
from typing import Any

from ..findings import CheckResult
from . import wording
from .device import Device
from .fit import Fit
from .model import Model
from .training import Training

CHECK = "memory"


@dataclass(frozen=True)
class Budget:
    model: Model
    device: Device
    fit: Fit | None  # None if the model cannot be counted

    def check(self) -> CheckResult:
        if self.fit is None:
            return CheckResult.unchecked(CHECK, self.model.why_uncounted)
        findings = [] if self.fit.comfortable else [wording.finding(self.fit)]
        scope = ", for the text model alone" if self.model.text_part_only else ""
        return CheckResult.of(CHECK, findings, wording.note(self.fit) + scope)

    def render(self) -> str:
        if self.fit is None:
            return f"Memory is unchecked: {self.model.why_uncounted}"
        scope = "\nOnly the text model is counted, not its vision or audio parts." * self.model.text_part_only
        return wording.breakdown(self.fit) + scope

    def to_json(self) -> dict[str, Any]:
        known = {"model": self.model.file, "device": asdict(self.device)}
        if self.fit is None:
            return {**known, "unchecked": self.model.why_uncounted}
        return {
            **known,
            "parameters": self.fit.shape.parameters,
            "parameters_per_core": self.fit.expected.parameters,
            "text_part_only": self.model.text_part_only,
            "given": asdict(self.fit.training),
            "at_least": {"settings": asdict(self.fit.favourable), "bytes": self.fit.least.terms()},
            "expected": {"settings": asdict(self.fit.usual), "bytes": self.fit.expected.terms()},
        }


def assess(model: Model, training: Training, device: Device) -> Budget:
    """Raises LayoutError if the options describe no possible job."""
    training.validate(model.shape.layers if model.shape else None)
    return Budget(model, device, Fit(model.shape, training, device, model.dtype) if model.shape else None)
