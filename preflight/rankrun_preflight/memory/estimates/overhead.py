"""Memory that no live tensor accounts for: the runtime's own, and what the allocator holds in reserve."""

from collections.abc import Mapping

from ..device import Device
from ..terms import Terms
from .engines import outgoing_gradients
from .holding import Stage, gathered_bytes, gradient_bytes, held_in
from .loss import bytes_a_logit
from .setup import FP32, Setup

# The Neuron runtime gives the scratchpad whole pages. Spills to it go through DMA rings, which the
# compiler's reports put at an eighth of its size.
_SCRATCHPAD_PAGE = 512 << 20
_RINGS = 1 / 8
# What CUDA's libraries allocate for themselves once products have run, beyond the context.
_LIBRARY_BYTES = 128 << 20
# Of the tensors that come and go, the part that PyTorch's allocator holds as gaps between blocks. It grows
# with the number of short-lived tensors, and FSDP1 also keeps blocks from reuse until their streams are done.
_GAPS = {"compiled": 0.02, "fused": 0.06, "eager": 0.15, "fsdp1": 0.3}


def runtime_bytes(terms: Terms, setup: Setup, device: Device) -> int:
    """A framework that keeps to a fraction of the device leaves the context outside that fraction."""
    settings = setup.settings
    degrees = (settings.tp, settings.pp, settings.cp, settings.ep, settings.replicas // settings.cp)
    groups = device.group_bytes * sum(degree > 1 for degree in degrees)
    if settings.memory_fraction < 1:  # it is measured at start-up, before any pipeline stage has sent
        groups = device.group_bytes * setup.framework.communicators * (settings.tp > 1)
        return 0 if setup.framework.compiler else groups + _LIBRARY_BYTES * (device.kind == "gpu")
    scratch = terms.activations + terms.logits if device.kind == "neuron" else 0
    rest_of_page = -scratch % _SCRATCHPAD_PAGE
    return device.runtime_bytes + groups + rest_of_page + int(_RINGS * scratch)


def reserved_bytes(peaks: Mapping[str, Terms], stage: Stage, setup: Setup) -> int:
    """The most that PyTorch's CUDA allocator holds when nothing presses it to give blocks back."""
    held = [terms.total + _idle_bytes(terms, stage, setup) for terms in peaks.values()]
    if setup.trains and (forward := peaks["forward"]).logits:
        logits, full = setup.tokens * stage.vocabulary, setup.settings.loss == "full"
        at_loss = forward._replace(logits=int(logits * bytes_a_logit(setup)[2]))
        # A freed block serves only a request that is no larger: the 16-bit logits' is too small for their
        # fp32 copies, and theirs may be too small for the head's gradient on its way out.
        stranded = setup.compute_bytes * logits * (full and setup.framework.logits != "in-place")
        outgoing = outgoing_gradients(stage.larger_end, setup).total * setup.fsdp
        stranded += outgoing * (outgoing > logits * (FP32 if full else setup.compute_bytes))
        held.append(at_loss.total + stranded + _idle_bytes(at_loss, stage, setup))
    return max(held)


def _idle_bytes(terms: Terms, stage: Stage, setup: Setup) -> int:
    kernels = "compiled" if setup.settings.compile else "fused" if setup.fused else "eager"
    idle = int(_GAPS.get(setup.engine, _GAPS[kernels]) * (terms.activations + terms.logits))
    if setup.fsdp and setup.settings.tp > 1:  # TP's stream keeps a whole input and output from reuse
        hidden = max((layer.hidden for layer, _ in stage.runs), default=0)
        idle += 2 * setup.compute_bytes * setup.tokens * hidden
    if setup.fsdp and setup.trains:
        # Each stream has a pool of its own: one for the reduced gradients, one for arriving weights.
        units = [stage.ends, *(held_in(layer, setup) for layer, _ in stage.runs)]
        idle += gradient_bytes(stage.held, setup) - terms.gradients
        idle += max(gathered_bytes(unit, setup) for unit in units) * (setup.shards(3) > 1)
    return idle
