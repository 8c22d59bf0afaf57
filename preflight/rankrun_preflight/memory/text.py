"""The answer and the findings, in words."""

import textwrap
from collections.abc import Sequence

from rankrun_preflight.findings import Finding
from rankrun_preflight.memory.advice import Suggestion, largest_batch
from rankrun_preflight.memory.description import GLUE, as_options, assumptions
from rankrun_preflight.memory.device import GIB
from rankrun_preflight.memory.estimates.setup import Setup
from rankrun_preflight.memory.fit import Fit, Phase

# The table of phases and the bar chart of what fills a core.

BAR_WIDTH = 60
LABELS = {
    "weights": "weights",
    "gradients": "gradients",
    "optimizer": "optimizer state",
    "activations": "activations",
    "logits": "logits and loss",
    "kv_cache": "KV cache",
    "buffers": "buffers",
}


def phase_table(phases: list[Phase], noun: str) -> list[str]:
    width = max(15, *(len(phase.name) for phase in phases))
    lines = [f"{f'GiB a {noun}':<{width}} {'at least':>9} {'expected':>9} {'up to':>9}"]
    for phase in phases:
        expected, high = ("?", "?") if phase.high is None else map(_cell, (phase.expected, phase.high))
        lines.append(f"{phase.name:<{width}} {_cell(phase.low):>9} {expected:>9} {high:>9}")
    return lines


def bars(phase: Phase, capacity: int, device: str, fill: str) -> list[str]:
    """Each term begins where the last one ended, so that it shows which of them crosses the limit."""
    sizes = {LABELS[term]: size for term, size in phase.terms._asdict().items()} | {"runtime": phase.runtime}
    scale = BAR_WIDTH / max(phase.expected, capacity, 1)
    limit, lines, filled = round(capacity * scale), [], 0
    for label, size in sizes.items():
        start, filled = round(filled * scale), filled + size
        if size > phase.expected / 2000:
            bar = (" " * start + fill * max(1, round(filled * scale) - start)).ljust(limit)
            lines.append(f"{label:<15} {_cell(size):>9} {bar[:limit]}|{bar[limit:]}")
    return [*lines, f"{'total':<15} {_cell(phase.expected):>9} {'-' * limit}+ {gib(capacity)} on {device}"]


def gib(size: int) -> str:
    return _cell(size).removesuffix(".00")


def _cell(size: int) -> str:
    return f"{size / GIB:,.2f}"


WIDTH = 104


def note(fit: Fit) -> str:
    if fit.impossible or not fit.peaks:
        return f"at least {gib(fit.worst.low)} of {gib(fit.most_bytes)} {_per(fit)}"
    return f"{gib(fit.worst.expected)} of {gib(fit.usable_bytes)} {_per(fit)}"


def breakdown(fit: Fit, fill: str = "#", with_phases: bool = True) -> str:
    worst, settings = fit.worst, fit.job.usual.settings
    stage = f", on pipeline stage {worst.stage + 1} of {settings.pp}" * (settings.pp > 1 and bool(fit.peaks))
    title = f"Expected at the peak of {worst.name}{stage}:" if fit.peaks else "What can be counted:"
    paragraphs = [
        phase_table(fit.phases, fit.job.device.noun) if with_phases else [],
        [title, *bars(worst, fit.usable_bytes, _capacity_name(fit.job.usual, fit.job.device.name), fill)],
        [_wrapped(line) for line in (_job(fit), *assumptions(fit.job), *_caveats(fit))],
    ]
    return "\n\n".join("\n".join(lines) for lines in paragraphs if lines)


def finding(fit: Fit, suggestions: Sequence[Suggestion]) -> Finding:
    details, fix = breakdown(fit, with_phases=False), _fix(fit, suggestions)
    if fit.impossible:
        return Finding("memory-exceeded", "error", f"{_refusal(fit)}\n{details}", fix)
    return Finding("memory-tight", "warning", f"{_warning(fit)}\n{details}", fix)


def _per(fit: Fit) -> str:
    return f"GiB a {fit.job.device.noun}"


def _job(fit: Fit) -> str:
    model, setup = fit.job.model, fit.job.usual
    work = "LoRA training" if setup.adapts else "Full training" if setup.trains else "Inference"
    line = f"{work} of {'' if model.exact else 'at least '}{model.parameters:,} parameters"
    if (held := fit.parameters_on_core) < model.parameters and model.shape:
        is_sharded = setup.settings.zero > 0 and setup.settings.shards > 1
        line += f", {held:,} a {fit.job.device.noun}" + " before sharding" * is_sharded
    if model.shape and setup.settings.tp > model.shape.attention.kv_heads:
        line += ", with KV heads copied"
    parts = ", ".join(f"{part.name} {part.parameters:,}" for part in model.components)
    return f"{line} ({parts})." if parts else f"{line}."


def _caveats(fit: Fit) -> list[str]:
    job = fit.job
    caveats = [job.model.caveat] if job.model.caveat else []
    if job.model.components and job.model.shape:
        caveats.append("the activations of its towers are not counted")
    if fit.comfortable and fit.reserved:
        shown = gib(min(fit.reserved, fit.usable_bytes))
        caveats.append(
            f"with the blocks that PyTorch caches and can give back, the card will show about {shown} GiB"
        )
    caveats += _oddities(fit)
    if job.doubt and max(fit.lows.values()) > fit.most_bytes:
        caveats.append(f"this is not refused, since {job.doubt}")
    if "model" in job.guessed:
        origin = job.origins.get("model", "the script")
        caveats.append(f"the model was read from {origin}, so this can only warn")
    return [f"Note: {caveat}." for caveat in (*caveats, *job.notes)]


def _oddities(fit: Fit) -> list[str]:
    """Settings that could be counted, but that the model or the framework is not known to take."""
    setup, shape = fit.job.usual, fit.job.model.shape
    settings, framework, oddities = setup.settings, setup.framework, []
    if shape and 0 < shape.learned_positions < settings.seq_len:
        oddities.append(f"the model has learned only {shape.learned_positions} positions")
    if settings.zero > framework.highest_zero:
        oddities.append(f"{framework.name or 'Neuron'} is not known to offer --zero {settings.zero}")
    if framework.compiler == "neuron" and setup.kind != "neuron":
        oddities.append(f"{framework.name} runs only on Neuron devices")
    return oddities


def _capacity_name(setup: Setup, device: str) -> str:
    fraction = setup.settings.memory_fraction
    return device + f" ({fraction:.0%} of it)" * (fraction < 1)


def _refusal(fit: Fit) -> str:
    worst = fit.worst
    device = _capacity_name(fit.job.favourable, fit.job.device.name)
    need = (
        f"a {fit.job.device.noun} needs at least {gib(worst.low)} GiB and {device} has {gib(fit.most_bytes)}"
    )
    if [phase.name for phase in fit.phases if phase.low > fit.most_bytes] == ["load"]:
        return f"loading fails{_once_loaded(fit)}: {need}"
    present = fit.job.favourable.settings.micro_batch
    if batch := largest_batch(fit, lambda other: not other.impossible, present):
        return f"{need}: a micro-batch of {batch} or less might fit"
    state = max(terms.state for terms in fit.least.values())
    return f"{need}: no batch size helps" + " at this length" * (state <= fit.most_bytes)


def _warning(fit: Fit) -> str:
    worst, device = fit.worst, _capacity_name(fit.job.usual, fit.job.device.name)
    have = f"{device} has {gib(fit.usable_bytes)}"
    if worst.high is None:
        return f"memory may run out: what can be counted is {gib(worst.expected)} {_per(fit)}, and {have}"
    if [phase.name for phase in fit.phases if (phase.high or 0) > fit.usable_bytes] == ["load"]:
        return (
            f"loading may fail{_once_loaded(fit)}: it takes up to {gib(worst.high)} {_per(fit)}, and {have}"
        )
    if worst.expected > fit.usable_bytes:
        return f"memory will probably run out: expect {gib(worst.expected)} {_per(fit)}, and {have}"
    return (
        f"memory may run out: expect {gib(worst.expected)} {_per(fit)}, up to {gib(worst.high)}, and {have}"
    )


def _once_loaded(fit: Fit) -> str:
    return ", although the model fits once loaded" * fit.changed(loading="sharded").comfortable


def _fix(fit: Fit, suggestions: Sequence[Suggestion]) -> str:
    if not suggestions:
        if fit.peaks:
            ways = "more cores, or shorter sequences"
        elif fit.job.usual.trains:
            ways = "--zero 3 on more cores, --lora-rank or --offload optimizer"
        else:
            ways = "--tp on more cores, --quantization fp8 or --offload weights"
        return f"use a device with more memory, {ways}.\n{_if_misread(fit)}"
    lines = [f"{_hosts(fit, suggestions)}{'each of these fits' if suggestions[1:] else 'this fits'}:"]
    for each in suggestions:
        outcome = f"expect {gib(each.fit.worst.expected)} GiB; largest micro-batch {each.largest_batch}"
        lines.append(_wrapped(f"  {as_options(each.options)}  ({outcome.replace(' ', GLUE)})", indent="    "))
    return "\n".join([*lines, _if_misread(fit)])


def _hosts(fit: Fit, suggestions: Sequence[Suggestion]) -> str:
    if "world_size" not in suggestions[0].options:
        return ""
    now, on_host = fit.job.usual.settings.world_size, fit.job.device.cores_per_host
    needed = "more hosts are needed" if on_host and now % on_host == 0 else "more cores are needed"
    return f"no layout was found for {now} core{'s' * (now > 1)}, so {needed}; "


def _if_misread(fit: Fit) -> str:
    if fit.job.preset:
        return "If the job is not as described, say how it differs: see rankrun memory --help."
    deciding = "--zero, --lora-rank, --workload" if fit.job.usual.trains else "--quantization"
    return f"If the job is not as assumed, say so: --preset, {deciding}; see rankrun memory --help."


def _wrapped(line: str, indent: str = "  ") -> str:
    return textwrap.fill(line, WIDTH, break_on_hyphens=False, subsequent_indent=indent).replace(GLUE, " ")
