"""Every operator passes through here: small ones run, large ones only get results of the right shape."""

import threading
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from rankrun.rehearsal.worker import journal
from rankrun.rehearsal.worker.torch import collectives, storages
from rankrun.rehearsal.worker.torch.inventing import SMALL_FLOATS, SMALL_OTHERS, invented
from rankrun.rehearsal.worker.torch.meter import meter
from rankrun.rehearsal.worker.torch.outlines import Outline, outline_of
from rankrun.rehearsal.worker.torch.storages import Facts, facts_of, tensors_in

# Data that is being prepared on the host keeps its values up to this size.
_HOST_FLOATS = 1 << 22
_MOST_BYTES_TO_RUN = 512 << 20
_COSTLY = ("mm", "conv", "attention", "rnn", "lstm")
_COPIES = ("copy_", "_foreach_copy_", "_to_copy")
_FAKE = torch._C._TorchDispatchModeKey.FAKE
_IMPLICIT = torch._C.DispatchKey.CompositeImplicitAutograd
_EXPLICIT = torch._C.DispatchKey.CompositeExplicitAutograd
_CPU = torch.device("cpu")
_Tensor, _plain_dispatch = torch.Tensor, torch.Tensor.__torch_dispatch__

# Set while a tensor is copied to the host. In torch's own code every tensor is there already.
leaving = threading.local()
device_generator = torch._C.Generator()


class Habits(NamedTuple):
    is_composite: bool
    is_view: bool
    is_costly: bool
    is_copy: bool
    is_random: bool
    returns_nothing: bool
    written: tuple[tuple[int, str], ...]  # the arguments that it changes


class Stage(TorchDispatchMode):  # type: ignore[misc]
    supports_higher_order_operators = True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # which would import dynamo, and cost a call for every operator

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch._C._get_dispatch_mode(_FAKE):  # DTensor works out its own shapes with torch's fake tensors
            return operator(*args, **kwargs)
        if any(kind.__torch_dispatch__ is not _plain_dispatch for kind in types):
            return NotImplemented  # a DTensor comes back with its local tensors
        if not hasattr(operator, "_schema"):
            raise NotImplementedError(f"{operator} cannot be rehearsed")
        if (habits := _habits(operator)).is_composite:  # where autograd is off, they come here whole
            return self._in_parts(operator, _IMPLICIT, args, kwargs)
        if habits.is_view:
            return operator(*args, **kwargs)
        if operator.namespace not in collectives.NAMESPACES:
            return _compute(operator, habits, args, kwargs)
        if collectives.is_basic(operator):
            return collectives.issue(operator, args)
        return self._in_parts(operator, _EXPLICIT, args, kwargs)

    def _in_parts(self, operator: Any, key: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        torch._C._push_on_torch_dispatch_stack(self)
        try:
            return operator._op_dk(key, *args, **kwargs)
        finally:
            torch._C._pop_torch_dispatch_stack(None)


def begin() -> None:
    """In every thread, since a mode belongs to one."""
    storages.adapt()
    bootstrap = threading.Thread._bootstrap_inner  # type: ignore[attr-defined]

    def on_stage(thread: threading.Thread) -> None:
        _enter()
        bootstrap(thread)

    threading.Thread._bootstrap_inner = on_stage  # type: ignore[attr-defined]
    _enter()


def _enter() -> None:
    torch._C._set_only_lift_cpu_tensors(True)  # so that torch.tensor(device="cuda") comes this way
    torch._C._push_on_torch_dispatch_stack(Stage())


@cache
def _habits(operator: Any) -> Habits:
    name, schema = operator.overloadpacket.__name__, operator._schema
    written = [(i, a.name) for i, a in enumerate(schema.arguments) if a.alias_info and a.alias_info.is_write]
    changes_only_the_view = torch.Tag.inplace_view in operator.tags and not name.startswith("resize")
    is_view = operator.is_view or changes_only_the_view or operator.namespace == "profiler"
    has_kernel = partial(torch._C._dispatch_has_kernel_for_dispatch_key, operator.name())
    return Habits(
        is_composite=operator.namespace == "aten" and has_kernel(_IMPLICIT) and not has_kernel("CPU"),
        is_view=is_view or name in ("_unsafe_view", "set_", "_local_scalar_dense"),
        is_costly=any(part in name for part in _COSTLY),
        is_copy=name in _COPIES,
        is_random=torch.Tag.nondeterministic_seeded in operator.tags,
        returns_nothing=not schema.returns,
        written=tuple(written),
    )


def _compute(operator: Any, habits: Habits, args: Any, kwargs: dict[str, Any]) -> Any:
    inputs = tensors_in((args, *kwargs.values()))
    asked = kwargs.get("device")
    if (asked.type == "meta" if asked else any(each.is_meta for each in inputs)) or not _are_dense(inputs):
        return operator(*args, **kwargs)
    if asked or kwargs.get("pin_memory"):
        kwargs = {**kwargs, "device": _CPU, **({"pin_memory": False} if "pin_memory" in kwargs else {})}
    known = [facts_of(each) for each in inputs]
    on_device = _goes_on_device(asked, known)
    if storages.all_on_device or (on_device and not habits.is_copy):
        # What torch's own code allocates has no device of ours until it meets a tensor that has.
        for tensor, facts in zip(inputs, known, strict=True):
            if not facts.on_device and not tensor.is_meta and (tensor.dim() or storages.all_on_device):
                facts.place_on_device()
    result, was_run = _result(operator, habits, args, kwargs, inputs, known, on_device)
    imaginary = not was_run or any(facts.imaginary for facts in known)
    for index, name in habits.written if imaginary else ():
        for tensor in tensors_in(args[index : index + 1] or [kwargs.get(name)]):
            facts_of(tensor).imaginary = True
    for tensor in tensors_in([result]):
        if tensor.layout is torch.strided:
            facts = facts_of(tensor)
            if not any(facts is other for other in known):
                facts.imaginary |= imaginary
                if on_device:
                    facts.place_on_device()
            elif not facts.hollow:
                facts.resize(tensor.untyped_storage().nbytes())
    return result


def _goes_on_device(asked: Any, known: list[Facts]) -> bool:
    if storages.all_on_device or (asked and asked.type != "cpu"):
        return True
    if getattr(leaving, "for_the_host", False):
        return False
    return any(facts.on_device for facts in known) if known else meter.phase == "backward"


def _result(
    operator: Any,
    habits: Habits,
    args: Any,
    kwargs: dict[str, Any],
    inputs: list[Any],
    known: list[Facts],
    on_device: bool,
) -> tuple[Any, bool]:
    """And whether the operator was really run."""
    is_data = inputs and not habits.is_costly and not (on_device or any(t.requires_grad for t in inputs))
    most_floats = _HOST_FLOATS if is_data else SMALL_FLOATS
    has_values = not any(facts.hollow for facts in known) and all(_is_small(t, most_floats) for t in inputs)
    if habits.returns_nothing:
        return (operator(*args, **kwargs), True) if has_values else (None, False)
    outline = outline_of(operator, args, kwargs)
    if outline is None:
        return _without_outline(operator, args, kwargs, inputs, known), True
    if has_values and _is_affordable(outline, most_floats):
        try:
            if habits.is_random and on_device and not storages.all_on_device:
                return _with_the_devices_chance(operator, args, kwargs), True
            return operator(*args, **kwargs), True
        except NotImplementedError:  # only a GPU has the kernel
            pass
        except (RuntimeError, IndexError):
            if not any(facts.imaginary for facts in known):
                raise
    return invented(operator, outline, inputs), False


def _with_the_devices_chance(operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """A draw on one rank's GPU leaves the host's numbers as they are on the other ranks."""
    hosts = torch.default_generator.get_state()
    torch.default_generator.set_state(device_generator.get_state())
    try:
        return operator(*args, **kwargs)
    finally:
        device_generator.set_state(torch.default_generator.get_state())
        torch.default_generator.set_state(hosts)


def _without_outline(
    operator: Any, args: Any, kwargs: dict[str, Any], inputs: list[Any], known: list[Facts]
) -> Any:
    """Its shapes depend on values, or its arguments are wrong, which the real kernel then says."""
    hollow = any(facts.hollow for facts in known)
    if hollow and operator is torch.ops.aten.equal.default:
        return True
    if hollow and sum(each.numel() * each.element_size() for each in inputs) > _MOST_BYTES_TO_RUN:
        _raise_what_the_meta_kernel_says(operator, args, kwargs)
    result = operator(*args, **kwargs)
    if any(facts.imaginary for facts in known) and torch.Tag.dynamic_output_shape in operator.tags:
        journal.branched()
    return result


def _raise_what_the_meta_kernel_says(operator: Any, args: Any, kwargs: dict[str, Any]) -> None:
    operator(*(each.to("meta") if isinstance(each, _Tensor) else each for each in args), **kwargs)
    raise NotImplementedError(f"{operator} cannot be rehearsed on tensors this large")


def _is_small(tensor: Any, most_floats: int) -> bool:
    most = most_floats if tensor.dtype.is_floating_point else SMALL_OTHERS
    return tensor.numel() <= most and not tensor.is_meta


def _is_affordable(outline: Outline, most_floats: int) -> bool:
    return outline.largest_float <= most_floats and outline.largest_other <= SMALL_OTHERS


def _are_dense(tensors: list[Any]) -> bool:
    return all(each.layout is torch.strided for each in tensors)
