"""The table, the assumptions and the findings, in words."""

import textwrap
from dataclasses import asdict

from ..findings import Finding
from .advice import largest_batch, smallest_change
from .device import GIB
from .fit import COMFORTABLE_PERCENT, Fit
from .training import option

WIDTH = 100
GLUE = "\N{NO-BREAK SPACE}"  # keeps an option on the same line as its value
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
    sizes = {label: (least[term], expected[term]) for term, label in ROWS.items()}
    sizes[fit.device.name] = (fit.device.most_bytes, fit.device.usable_bytes)
    width = max(map(len, sizes))
    table = [f"{'GiB a core':<{width}} {'at least':>12} {'expected':>12}"]
    table += [
        f"{label:<{width}} {low / GIB:12,.2f} {usual / GIB:12,.2f}" for label, (low, usual) in sizes.items()
    ]
    return "\n".join([*table, "", *map(_wrapped, _basis(fit))])


def finding(fit: Fit) -> Finding:
    if fit.impossible:
        return Finding("memory-exceeded", "error", f"{_refusal(fit)}\n{breakdown(fit)}", _fix(fit))
    headline = (
        f"memory may run out: expect {gib(fit.expected.peak)} GiB a core, over {COMFORTABLE_PERCENT}% of the "
        f"{gib(fit.device.usable_bytes)} on {fit.device.name}"
    )
    return Finding("memory-tight", "warning", f"{headline}\n{breakdown(fit)}", _fix(fit))


def _basis(fit: Fit) -> list[str]:
    shape, usual = fit.shape, asdict(fit.usual)
    counts = f"{shape.parameters:,} parameters, {fit.expected.parameters:,} a core"
    sharding = " before sharding" if fit.usual.zero else ""
    copied = ", with KV heads copied" if fit.usual.tp > shape.kv_heads else ""
    given = {field: value for field, value in asdict(fit.training).items() if value is not None}
    groups = {
        "Given": given,
        "Assumed": {field: value for field, value in usual.items() if field not in given},
        'Assumed for "at least"': {
            field: value for field, value in asdict(fit.favourable).items() if value != usual[field]
        },
    }
    lines = [f"Full training of {counts}{sharding}{copied}."]
    lines += [f"{title}: {_options(values)}" for title, values in groups.items() if values]
    if shape.experts and fit.usual.replicas > 1:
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
        lines = [f"train with {_options(change)}, and expect {note(fit.changed(**change))}."]
    else:
        lines = ["use a device with more memory, a higher --tp or --cp, or shorter sequences."]
    # A refusal already allows for the most favourable precision and checkpointing.
    deciding = ["zero", "optimizer"] + ([] if fit.impossible else ["precision", "activation_checkpointing"])
    if unsaid := [option(field) for field in deciding if getattr(fit.training, field) is None]:
        lines.append(f"If the job is not as assumed, say so with {' or '.join(unsaid)}.")
    lines.append("For LoRA, frozen layers, offloaded state or inference, launch with --skip memory.")
    return "\n".join(map(_wrapped, lines))


def _options(values: dict[str, int | str]) -> str:
    return " ".join(f"{option(field)}{GLUE}{value}" for field, value in values.items())


def _wrapped(line: str) -> str:
    return textwrap.fill(line, WIDTH, break_on_hyphens=False, subsequent_indent="  ").replace(GLUE, " ")
