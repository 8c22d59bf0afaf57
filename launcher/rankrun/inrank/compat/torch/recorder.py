"""Records torch's collectives at the dispatcher, where those of DDP, FSDP and compiled code also pass.

The functions of `torch.distributed` are not replaced, so `torch.compile` sees no change.
"""

import functools
import sys
import weakref
from _thread import get_ident
from typing import Any

from ... import call_sites, gaps, hook, recorder, stack_sample
from .. import untested
from . import dynamo, flight_recorder, forward_passes, groups, loaders, metrics, replicas, waits
from .calls import FROM_ANY, LOCAL_OPERATORS, OPERATORS, REDUCTIONS, Operator, describe, tensors_in

_TORCH_FUNCTIONS = "/distributed_c10d.py"
# What some collectives tell about a job's results.
_OBSERVERS: "dict[str, Any]" = {
    **dict.fromkeys(("all_reduce", "reduce", "all_gather", "gather"), metrics.note_if_named),
    **dict.fromkeys(("all_to_all", "send", "recv"), loaders.note_model_parallelism),
}
_transfers: "weakref.WeakKeyDictionary[Any, Any]" = weakref.WeakKeyDictionary()


def adapt(c10d: Any) -> None:
    groups.adapt(c10d, _install)


@functools.cache
def _install() -> None:
    """Registers the kernels, when the first world is created.

    At import most of torch is still missing, and a script that never initializes a process group should pay
    nothing.
    """
    torch = sys.modules["torch"]
    c10d, hide = torch._C._distributed_c10d, functools.partial(dynamo.hidden, torch)
    try:
        library = torch.library.Library("c10d", "IMPL")
        # torch cannot call a Python kernel during finalization, when a destructor may issue a collective.
        hook.before_python_ends.append(library._destroy)
        for name, operator in OPERATORS.items():
            if hasattr(torch.ops.c10d, name):
                kernel = _kernel(torch, getattr(torch.ops.c10d, name).default, operator)
                library.impl(name, hide(kernel), "BackendSelect", with_keyset=True)
    except Exception as error:
        raise gaps.UnsupportedError(untested("torch", torch.__version__) or repr(error)) from error
    c10d.Work.wait = hide(_wrap_wait(c10d.Work.wait))
    c10d.Work.get_future = hide(_wrap_get_future(c10d.Work.get_future))
    for name in ("send", "recv", "recv_anysource"):
        setattr(c10d.ProcessGroup, name, hide(_wrap_transfer(getattr(c10d.ProcessGroup, name))))
    flight_recorder.turn_on(torch.__version__)
    stack_sample.wait_finders.append(waits.find)
    recorder.record_caught_exceptions(hide)
    recorder.record_exception_class(torch.cuda.OutOfMemoryError, hide)
    with gaps.Guard("replicas and data are not compared"):
        replicas.install(torch)
        loaders.install(torch)
        forward_passes.install(torch)
    if unknown := unknown_operators(torch):
        gaps.report(f"these operators of torch {torch.__version__} are not watched: {', '.join(unknown)}")


def unknown_operators(torch: Any) -> "list[str]":
    """The c10d operators of this release that rankrun does not know."""
    names = (name.partition("::") for name in torch._C._dispatch_get_all_op_names())
    return sorted({name for space, _, name in names if space == "c10d"} - {*OPERATORS, *LOCAL_OPERATORS})


def _recorder_for(torch: Any, overload: Any, operator: Operator) -> Any:
    """The function that records one call of an operator. It returns the step, or None if there is none."""
    places = {argument.name: index for index, argument in enumerate(overload._schema.arguments)}
    group_at, reduction_at = places["process_group"], places.get("reduce_op")
    async_at = places.get("async_op")
    unbox = torch._C._distributed_c10d.ProcessGroup.unbox
    operation, data_at, root_at = operator
    is_transfer = operation in ("send", "recv")
    peer_at = 2 if is_transfer else root_at
    observe = _OBSERVERS.get(operation)

    def _record(records: recorder.CallRecorder, arguments: Any) -> Any:
        if not (tensors := tensors_in(arguments[data_at])):
            return None
        sequence = groups.sequence_of(unbox(arguments[group_at]), tensors[0].device)
        if sequence is None:
            return None
        if tensors[0].is_cuda and torch.cuda.is_current_stream_capturing():
            flight_recorder.has_captured = True
            return None  # it is only captured, and replays bypass the dispatcher
        peer = 0 if peer_at is None else arguments[peer_at]
        if not 0 <= peer < len(sequence.members):  # torch will reject it, with its own message
            return None
        group = sequence.any_source if operation == FROM_ANY else sequence.group
        if is_transfer:
            group = sequence.channel(operation == "send", peer, arguments[3])
        if group is None:
            return None
        root = None if root_at is None else sequence.members[peer]
        summary = (operation, root, tensors[0].dtype, tuple([tensor.shape for tensor in tensors]))
        reduction = "" if reduction_at is None else _reduction(arguments[reduction_at])
        step = records.record(group, (summary, reduction), _describe)
        if observe:
            observe(sequence, tensors[0])
        # Before torch 2.8 every call is asynchronous, and a synchronous function then waits for it.
        is_async = async_at is None or async_at >= len(arguments) or arguments[async_at]
        if is_async and _returns_work_to_the_script():
            records.unawaited.setdefault(group, step[1])
        else:
            records.unawaited.pop(group, None)
        return step

    return _record


def _kernel(torch: Any, overload: Any, operator: Operator) -> Any:
    """The dispatcher kernel for an operator, which records each call and then passes it on."""
    redispatch = overload._handle.redispatch_boxed
    below = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)
    without_torch_function = torch._C.DisableTorchFunction  # the script's tensor subclasses must not see us
    record = _recorder_for(torch, overload, operator)
    is_monitored = operator.operation == "monitored_barrier"

    def _collective(keys: Any, *arguments: Any) -> Any:
        if (records := recorder.current) is None:
            return redispatch(keys & below, *arguments)
        thread, step = get_ident(), None
        records.latest.pop(thread, None)
        with recorder.guard, without_torch_function():
            step = record(records, arguments)
        if (
            not step
            or thread in records.inside
            or (is_monitored and arguments[3] < recorder.POLLING_MILLISECONDS)
        ):
            return redispatch(keys & below, *arguments)
        records.inside[thread] = step
        try:
            if step[1] > 1:
                return redispatch(keys & below, *arguments)
            # NCCL connects at a group's first call, and blocks until all members have made it.
            with stack_sample.Connecting():
                return redispatch(keys & below, *arguments)
        except Exception as error:
            with recorder.guard:
                if not gaps.is_from_a_signal_handler(error):  # a handler runs only after the call was issued
                    records.retract(*step)
            raise
        finally:
            records.inside.pop(thread, None)

    return _collective


def _describe(summary: Any) -> recorder.Call:
    return describe(*summary)


def _calling_frame() -> Any:
    """The nearest frame outside this module and the wrapper that hides it from dynamo."""
    frame: Any = sys._getframe(1)
    while frame and frame.f_code.co_filename in (__file__, dynamo.__file__):
        frame = frame.f_back
    return frame


def _calling_file() -> str:
    return frame.f_code.co_filename if (frame := _calling_frame()) else "<native>"


def _reduction(boxed: Any) -> str:
    """The name of a boxed ReduceOp.

    Older releases cannot unbox one, so it is read from the caller's locals.
    """
    if boxed._has_method("op"):
        return str(REDUCTIONS[boxed.op()])
    options = _calling_frame().f_locals.get("opts") if _calling_file().endswith(_TORCH_FUNCTIONS) else None
    return REDUCTIONS[int(options.reduceOp.op)] if options and hasattr(options, "reduceOp") else ""


def _returns_work_to_the_script() -> bool:
    """Whether the script gets the call's `Work` handle, so that we see it being waited on.

    DDP's reducer and the functional collectives keep theirs, and wait on them in C++.
    """
    file = _calling_file()
    return file.endswith(_TORCH_FUNCTIONS) or call_sites.kind_of(file) != call_sites.FRAMEWORK


# Each wrapper has the name of its method and a `self` argument. pybind11 checks both to tell that the wrapper
# is not a subclass's override.
def _wrap_transfer(native: Any) -> Any:
    @functools.wraps(native)
    def transfer(self: Any, *arguments: Any, **options: Any) -> Any:
        work = native(self, *arguments, **options)
        if work is not None and recorder.current and (step := recorder.current.latest.get(get_ident())):
            with recorder.guard:
                _transfers[work] = step
        return work

    transfer.__code__ = transfer.__code__.replace(co_name=native.__name__)  # type: ignore[attr-defined]
    return transfer


def _wrap_wait(native: Any) -> Any:
    @functools.wraps(native)
    def wait(self: Any, *limit: Any, **options: Any) -> Any:
        thread, step = get_ident(), None
        if (records := recorder.current) is None or thread in records.inside:
            return native(self, *limit, **options)
        if any(map(recorder.is_short_timeout, (*limit, *options.values()))):
            return native(self, *limit, **options)
        with recorder.guard:
            # A synchronous call waits for what it has just issued. For other handles the step is unknown.
            is_synchronous = _calling_file().endswith(_TORCH_FUNCTIONS)
            step = _transfers.get(self) or (records.latest.pop(thread, None) if is_synchronous else None)
            if step:
                records.unawaited.pop(step[0], None)
            else:
                records.unawaited.clear()
        records.inside[thread] = step
        try:
            return native(self, *limit, **options)
        finally:
            records.inside.pop(thread, None)

    return wait


def _wrap_get_future(native: Any) -> Any:
    @functools.wraps(native)
    def get_future(self: Any) -> Any:
        stack_sample.has_callbacks = True
        if records := recorder.current:
            records.unawaited.clear()
        return native(self)

    return get_future
