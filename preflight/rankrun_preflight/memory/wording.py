"""The table, the assumptions and the findings, in words."""

import textwrap
from dataclasses import asdict

from ..findings import Finding
from .advice import largest_batch, smallest_change
from .device import GIB
from .fit import COMFORTABLE_PERCENT, Fit
from .training import option

WIDTH = 100
ROWS = {
    "weights": "weights",
    "gradients": "gradients",
    "optimizer": "optimizer state",
    "activations": "activations",
    "logits": "logits and loss",
    "buffers": "buffers",
    "peak": "peak",
}


def gib(size: int) -> str:
    return f"{size / GIB:,.2f}".removesuffix(".00")


def note(fit: Fit) -> str:
    if fit.impossible:
        return f"at least {gib(fit.least.peak)} of {gib(fit.device.most_bytes)} GiB a core"
    return f"{gib(fit.expected.peak)} of {gib(fit.device.usable_bytes)} GiB a core"


def breakdown(fit: Fit) -> str:
    least, expected = fit.least.terms(), fit.expected.terms()
    rows = [("GiB a core", "at least", "expected")]
    rows += [
        (label, f"{least[term] / GIB:,.2f}", f"{expected[term] / GIB:,.2f}") for term, label in ROWS.items()
    ]
    rows.append(
        (fit.device.name, f"{fit.device.most_bytes / GIB:,.2f}", f"{fit.device.usable_bytes / GIB:,.2f}")
    )
    label_width = max(len(label) for label, _, _ in rows)
    table = [f"{label:<{label_width}}  {low:>9}  {usual:>9}" for label, low, usual in rows]
    return "\n".join(
        [*table, "", *(textwrap.fill(line, WIDTH, break_on_hyphens=False) for line in _basis(fit))]
    )


def finding(fit: Fit) -> Finding:
    if fit.impossible:
        return Finding("memory-exceeded", "error", f"{_refusal(fit)}\n{breakdown(fit)}", _fix(fit))
    headline = (
        f"memory may run out: expect {gib(fit.expected.peak)} GiB a core, over {COMFORTABLE_PERCENT}% of the "
        f"{gib(fit.device.usable_bytes)} on {fit.device.name}"
    )
    return Finding("memory-tight", "warning", f"{headline}\n{breakdown(fit)}", _fix(fit))


def _basis(fit: Fit) -> list[str]:
    shape, usual = fit.shape, fit.usual
    copied = ", with KV heads copied" if usual.tp > shape.kv_heads else ""
    given = asdict(fit.training)
    stated = {field: value for field, value in asdict(usual).items() if given[field] is not None}
    assumed = {field: value for field, value in asdict(usual).items() if given[field] is None}
    favourable = {
        field: value for field, value in asdict(fit.favourable).items() if value != assumed.get(field, value)
    }
    lines = [
        f"Full training of {shape.parameters:,} parameters, {fit.expected.parameters:,} a core"
        f"{' before sharding' if usual.zero else ''}{copied}.",
        f"Given: {_options(stated)}",
    ]
    if assumed:
        lines.append(f"Assumed: {_options(assumed)}")
    if favourable:
        lines.append(f'Assumed for "at least": {_options(favourable)}')
    if shape.experts and usual.replicas > 1:
        lines.append('"At least" spreads the experts over all ranks; "expected" has no expert parallelism.')
    return lines


def _refusal(fit: Fit) -> str:
    batch = largest_batch(fit, lambda other: not other.impossible)
    if batch:
        outlook = f"a micro-batch of {batch} or less might fit"
    elif fit.least.state > fit.device.most_bytes:
        outlook = "no batch size helps"
    else:
        outlook = "no batch size helps at this length"
    need, have = gib(fit.least.peak), gib(fit.device.most_bytes)
    return f"a core needs at least {need} GiB and {fit.device.name} has {have}: {outlook}"


def _fix(fit: Fit) -> str:
    if change := smallest_change(fit):
        lines = [f"train with {_options(change)}", f"(expected: {note(fit.changed(**change))})."]
        lines = textwrap.wrap(" ".join(lines), WIDTH, break_on_hyphens=False)
    else:
        lines = ["use a device with more memory, a higher --tp or --cp, or shorter sequences."]
    telling = (
        ["zero", "optimizer"]
        if fit.impossible
        else ["zero", "optimizer", "precision", "activation_checkpointing"]
    )
    if unsaid := [option(field) for field in telling if getattr(fit.training, field) is None]:
        lines.append(f"If the job is not as assumed, say so with {', '.join(unsaid)}.")
    lines.append("For LoRA, frozen layers, offloaded state or inference, launch with --skip memory.")
    return "\n".join(lines)


def _options(values: dict[str, int | str]) -> str:
    return " ".join(f"{option(field)} {value}" for field, value in values.items())
