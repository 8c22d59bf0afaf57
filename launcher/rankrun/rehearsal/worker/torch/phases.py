"""Follows a training step through its phases, and tells weights, gradients and state from the rest."""

import functools
import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from rankrun.rehearsal.worker import journal
from rankrun.rehearsal.worker.torch.meter import meter
from rankrun.rehearsal.worker.torch.storages import facts_within, tensors_in

_BETWEEN = "between steps"
_seen: "weakref.WeakSet[Any]" = weakref.WeakSet()
_depth = {"modules": 0, "optimizers": 0}
_passes_at_the_last_step = 0


def adapt() -> None:
    torch.nn.Module._call_impl = _noting_forward(torch.nn.Module._call_impl)
    torch.autograd.backward = _noting_backward(torch.autograd.backward)
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)
    journal.before_the_end.append(lambda: meter.report(again=True))


def _noting_forward(call: Any) -> Any:
    def _call_impl(module: Any, *args: Any, **kwargs: Any) -> Any:
        if _depth["modules"] or meter.phase == "backward":
            return call(module, *args, **kwargs)
        if module not in _seen:
            _seen.add(module)
            _mark("weights", [*module.parameters(), *module.buffers()])
        if next(module.parameters(), None) is None:  # a loss, or a transform of the data
            return call(module, *args, **kwargs)
        meter.enter("forward")
        _depth["modules"] += 1
        try:
            return call(module, *args, **kwargs)
        finally:
            _depth["modules"] -= 1
            journal.computed()

    return _call_impl


def _noting_backward(backward: Any) -> Any:
    @functools.wraps(backward)
    def noted(*args: Any, **kwargs: Any) -> Any:
        if meter.phase == "backward":  # a reentrant checkpoint's
            return backward(*args, **kwargs)
        meter.enter("backward")
        try:
            return backward(*args, **kwargs)
        finally:
            meter.enter(_BETWEEN)
            journal.count("backward")
            journal.computed()
            meter.report()

    return noted


def _before_step(optimizer: Any, args: Any, kwargs: Any) -> None:
    weights = [weight for group in optimizer.param_groups for weight in group["params"]]
    _mark("weights", weights)
    _mark("gradients", (weight.grad for weight in weights if weight.grad is not None))
    _depth["optimizers"] += 1
    if meter.phase != "backward":
        meter.enter("optimizer step")


def _after_step(optimizer: Any, args: Any, kwargs: Any) -> None:
    global _passes_at_the_last_step
    states = (state.values() for state in optimizer.state.values() if isinstance(state, dict))
    _mark("optimizer", tensors_in(list(map(list, states))))
    _depth["optimizers"] -= 1
    # Several optimizers may share one step, and one may step within another or within the backward pass.
    if meter.phase != "backward" and not _depth["optimizers"]:
        meter.enter(_BETWEEN)
        meter.report(again=journal.done["steps"] < 2)
    if (passes := journal.done["passes"]) != _passes_at_the_last_step or not passes:
        _passes_at_the_last_step = passes
        journal.step()


def _mark(term: str, tensors: Iterable[Any]) -> None:
    for tensor in tensors:
        if block := facts_within(tensor).block:
            block.term = term
