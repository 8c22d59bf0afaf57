"""Records torch's collectives at the dispatcher, which those from DDP, FSDP and compiled code pass too.

`torch.distributed`'s collectives stay the functions that they are, so `torch.compile` sees no change.
"""

import functools
import sys
import weakref
from _thread import get_ident
from typing import Any

from ... import call_sites, gaps, hook, recorder, stack_sample, threads
from ...releases import untested
from . import flight_recorder, groups, waits
from .calls import FROM_ANY, LOCAL_OPERATORS, OPERATORS, REDUCTIONS, Operator, describe, tensors_in

_TORCH_FUNCTIONS = "/distributed_c10d.py"
_transfers: "weakref.WeakKeyDictionary[Any, Any]" = weakref.WeakKeyDictionary()


def adapt(c10d: Any) -> None:
    groups.adapt(c10d, _install)


@functools.cache
def _install() -> None:
    """Not at import: most of torch is missing then, and a script that forms no world pays nothing."""
    torch = sys.modules["torch"]
    c10d, hide = torch._C._distributed_c10d, functools.partial(_hidden_from_dynamo, torch)
    try:
        library = torch.library.Library("c10d", "IMPL")
        # torch cannot call a Python kernel while Python ends, and a destructor may issue a collective then.
        hook.before_python_ends.append(library._destroy)
        for name, operator in OPERATORS.items():
            if hasattr(torch.ops.c10d, name):
                kernel = _kernel(torch, getattr(torch.ops.c10d, name).default, operator)
                library.impl(name, hide(kernel), "BackendSelect", with_keyset=True)
    except Exception as error:
        raise RuntimeError(untested("torch", torch.__version__) or repr(error)) from error
    c10d.Work.wait = hide(_noting_wait(c10d.Work.wait))
    c10d.Work.get_future = hide(_noting_future(c10d.Work.get_future))
    for name in ("send", "recv", "recv_anysource"):
        setattr(c10d.ProcessGroup, name, hide(_noting_transfer(getattr(c10d.ProcessGroup, name))))
    flight_recorder.turn_on(torch.__version__)
    stack_sample.finders.append(waits.find)
    recorder.listen(hide)
    recorder.follow(torch.cuda.OutOfMemoryError, hide)
    if unknown := unknown_operators(torch):
        gaps.report(f"these operators of torch {torch.__version__} are not watched: {', '.join(unknown)}")


def unknown_operators(torch: Any) -> "list[str]":
    names = (name.partition("::") for name in torch._C._dispatch_get_all_op_names())
    return sorted({name for space, _, name in names if space == "c10d"} - {*OPERATORS, *LOCAL_OPERATORS})


def _kernel(torch: Any, overload: Any, operator: Operator) -> Any:
    redispatch = overload._handle.redispatch_boxed
    below = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)
    places = {argument.name: index for index, argument in enumerate(overload._schema.arguments)}
    group_at, reduction_at = places["process_group"], places.get("reduce_op")
    async_at = places.get("async_op")
    unbox, unseen_by_the_script = torch._C._distributed_c10d.ProcessGroup.unbox, torch._C.DisableTorchFunction
    operation, data_at, root_at = operator
    is_transfer, is_monitored = operation in ("send", "recv"), operation == "monitored_barrier"

    def _record(book: recorder.CallRecorder, arguments: Any) -> Any:
        if not (tensors := tensors_in(arguments[data_at])):
            return None
        sequence = groups.sequence_of(unbox(arguments[group_at]), tensors[0].device)
        if sequence is None:
            return None
        if tensors[0].is_cuda and torch.cuda.is_current_stream_capturing():
            flight_recorder.has_captured = True
            return None  # it is not issued now, and its replays do not come this way
        peer = arguments[2] if is_transfer else 0 if root_at is None else arguments[root_at]
        if not 0 <= peer < len(sequence.members):  # torch refuses it, and says why
            return None
        group = sequence.inbox if operation == FROM_ANY else sequence.group
        if is_transfer:
            group = sequence.channel(operation == "send", peer, arguments[3])
        if group is None:
            return None
        root = None if root_at is None else sequence.members[peer]
        facts = (operation, root, tensors[0].dtype, tuple([tensor.shape for tensor in tensors]))
        reduction = "" if reduction_at is None else _reduction(arguments[reduction_at])
        step = book.record(group, (facts, reduction), _describe)
        # Before torch 2.8 every call is asynchronous, and a synchronous function then waits for it.
        is_async = async_at is None or async_at >= len(arguments) or arguments[async_at]
        if is_async and _hands_out_a_handle():
            book.unawaited.setdefault(group, step[1])
        else:
            book.unawaited.pop(group, None)
        return step

    def _collective(keys: Any, *arguments: Any) -> Any:
        if (book := recorder.current) is None:
            return redispatch(keys & below, *arguments)
        thread, step = get_ident(), None
        book.latest.pop(thread, None)
        with recorder.guard, unseen_by_the_script():
            step = _record(book, arguments)
        if (
            not step
            or thread in book.inside
            or (is_monitored and arguments[3] < recorder.PROBING_MILLISECONDS)
        ):
            return redispatch(keys & below, *arguments)
        book.inside[thread] = step
        try:
            if step[1] > 1:
                return redispatch(keys & below, *arguments)
            # NCCL connects at a group's first call, and blocks until all have come.
            with threads.Connecting():
                return redispatch(keys & below, *arguments)
        except Exception as error:
            with recorder.guard:
                if not gaps.is_from_a_signal_handler(error):  # that runs once the call has been issued
                    book.retract(*step)
            raise
        finally:
            book.inside.pop(thread, None)

    return _collective


def _describe(facts: Any) -> recorder.Call:
    return describe(*facts)


def _calling_frame() -> Any:
    frame: Any = sys._getframe(1)
    while frame and frame.f_code.co_filename == __file__:
        frame = frame.f_back
    return frame


def _calling_file() -> str:
    return frame.f_code.co_filename if (frame := _calling_frame()) else "<native>"


def _reduction(boxed: Any) -> str:
    """Older releases give no way into a boxed ReduceOp. There it is read from the function that boxed it."""
    if boxed._has_method("op"):
        return str(REDUCTIONS[boxed.op()])
    options = _calling_frame().f_locals.get("opts") if _calling_file().endswith(_TORCH_FUNCTIONS) else None
    return REDUCTIONS[int(options.reduceOp.op)] if options and hasattr(options, "reduceOp") else ""


def _hands_out_a_handle() -> bool:
    """DDP's reducer and the functional collectives keep theirs, and wait on it out of our sight."""
    file = _calling_file()
    return file.endswith(_TORCH_FUNCTIONS) or call_sites.kind_of(file) != call_sites.MACHINERY


# Each wrapper has its method's name, and `self`. By those pybind11 knows that it is no subclass's override.
def _noting_transfer(native: Any) -> Any:
    @functools.wraps(native)
    def transfer(self: Any, *arguments: Any, **options: Any) -> Any:
        work = native(self, *arguments, **options)
        if work is not None and recorder.current and (step := recorder.current.latest.get(get_ident())):
            with recorder.guard:
                _transfers[work] = step
        return work

    transfer.__code__ = transfer.__code__.replace(co_name=native.__name__)  # type: ignore[attr-defined]
    return transfer


def _noting_wait(native: Any) -> Any:
    @functools.wraps(native)
    def wait(self: Any, *limit: Any, **options: Any) -> Any:
        thread, step = get_ident(), None
        if (book := recorder.current) is None or thread in book.inside:
            return native(self, *limit, **options)
        if any(map(recorder.is_brief, (*limit, *options.values()))):
            return native(self, *limit, **options)
        with recorder.guard:
            # A synchronous call waits for what it has just issued. Another handle's collective is not known.
            is_synchronous = _calling_file().endswith(_TORCH_FUNCTIONS)
            step = _transfers.get(self) or (book.latest.pop(thread, None) if is_synchronous else None)
            if step:
                book.unawaited.pop(step[0], None)
            else:
                book.unawaited.clear()
        book.inside[thread] = step
        try:
            return native(self, *limit, **options)
        finally:
            book.inside.pop(thread, None)

    return wait


def _noting_future(native: Any) -> Any:
    @functools.wraps(native)
    def get_future(self: Any) -> Any:
        threads.has_callbacks = True
        if book := recorder.current:
            book.unawaited.clear()
        return native(self)

    return get_future


def _hidden_from_dynamo(torch: Any, function: Any) -> Any:
    """Within a compiled region, dynamo would take each Python frame that it meets for more to compile."""
    frames = torch._C._dynamo.eval_frame
    if hasattr(frames, "set_code_exec_strategy"):
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
        function._torchdynamo_disable = True
        return function

    @functools.wraps(function)
    def hidden(*arguments: Any, **options: Any) -> Any:
        compiler = frames.set_eval_frame(None)  # these releases cannot skip the frames below a function
        try:
            return function(*arguments, **options)
        finally:
            frames.set_eval_frame(compiler)

    frames.skip_code(hidden.__code__)  # type: ignore[attr-defined]
    vars(hidden)["_torchdynamo_disable"] = True
    return hidden
