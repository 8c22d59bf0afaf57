"""Accounts of running out of memory, on a device or on the host."""

from collections.abc import Iterator, Sequence

from rankrun.logs.accounts.account import Account
from rankrun.logs.clues import Clue, of_kind, ranks_of
from rankrun.logs.wording import at, was, who

_SMALLER = "lower the micro-batch or the sequence length, recompute activations, or shard the model further"
_DEVICES = {
    "neuron-oom": ("Neuron", f"{_SMALLER}. rankrun memory shows which layouts fit a core."),
    "tpu-oom": ("TPU", f"{_SMALLER}. rankrun memory shows which layouts fit."),
    "gpu-oom": (
        "GPU",
        f"{_SMALLER}, and see that no other process holds the GPU. rankrun memory shows what fits.",
    ),
    "xla-oom": ("", f"{_SMALLER}. On a GPU, also see XLA_PYTHON_CLIENT_MEM_FRACTION."),
}
_FIGURES = {"needs": "needs {}", "asked": "asked for {}", "free": "{} free", "has": "capacity {}"}


def device_memory(clues: Sequence[Clue]) -> Iterator[Account]:
    if not (full := of_kind(clues, *_DEVICES)):
        return
    full.sort(key=lambda clue: (clue.weight == "hint", not clue.locations, not clue.facts))
    named = min(full, key=lambda clue: list(_DEVICES).index(clue.kind))
    device, fix = _DEVICES[named.kind]
    if "CUDA" in named.text:
        device = "CUDA"
    facts = next((clue.facts for clue in full if clue.facts.keys() & _FIGURES), {})
    figures = ", ".join(form.format(_size(facts[name])) for name, form in _FIGURES.items() if name in facts)
    if named.facts.get("space", "hbm") != "hbm":
        device = f"TPU {named.facts['space']}"
        fix = "give the kernel smaller blocks; this is the core's scratch memory, not its HBM."
    headline = f"{who(full)} ran out of memory on the device" + (f" ({device})" if device else "")
    rows = [f"The {'compiler' if 'needs' in facts else 'allocator'} says: {figures}."] if figures else []
    yield Account("device-out-of-memory", headline + at(full[0].locations), full, fix, ranks_of(full), rows)


def host_memory(clues: Sequence[Clue], killed: Sequence[Clue]) -> Iterator[Account]:
    """`killed` are the processes that got SIGKILL from no launcher."""
    if not (full := of_kind(clues, "host-oom")):
        return
    fix = "ask for more host memory, or use fewer ranks or loader workers on each host."
    if all(clue.weight != "fatal" for clue in full):
        headline = f"{who(full)} ran out of memory on the host{at(full[0].locations)}"
        yield Account("rank-out-of-memory", headline, full, fix, ranks_of(full))
        return
    # slurmstepd speaks under the label of a node's first task, whichever task was killed.
    named = [clue for clue in full if "Out Of Memory" in clue.text]
    victims = [*killed, *named] if ranks_of(killed) else named or list(killed)
    hosts = {clue.host for clue in victims or full if clue.host}
    headline = f"{who(victims)} {was(ranks_of(victims))} killed: the host ran out of memory"
    yield Account("rank-out-of-memory", headline, [*full, *killed], fix, ranks_of(victims), hosts=hosts)


def _size(text: str) -> str:
    """Neuron's compiler gives gigabytes with six decimals and no unit."""
    whole, _, decimals = text.strip().partition(".")
    return f"{float(text):.2f}GB" if whole.isdecimal() and decimals.isdecimal() else text.strip()
