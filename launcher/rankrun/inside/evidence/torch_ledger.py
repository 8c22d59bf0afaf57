"""Records torch's collectives at the dispatcher, which those from DDP, FSDP and compiled code pass too.

`torch.distributed`'s collectives stay the functions that they are, so `torch.compile` sees no change.
"""

import functools
import sys
import weakref
from _thread import get_ident
from typing import Any

from ..adapting import complain
from . import ledger, pose, swallowing, torch_groups, torch_waits
from .torch_calls import FROM_ANY, OPERATORS, Operator, describe, tensors_in

_libraries: "list[Any]" = []
_transfers: "weakref.WeakKeyDictionary[Any, Any]" = weakref.WeakKeyDictionary()


def adapt(c10d: Any) -> None:
    torch_groups.adapt(c10d, _install)


@functools.cache
def _install() -> None:
    """Not at import: most of torch is missing then, and a script that forms no world pays nothing."""
    torch = sys.modules["torch"]
    try:
        c10d = torch._C._distributed_c10d
        _libraries.append(library := torch.library.Library("c10d", "IMPL"))
        for name, operator in OPERATORS.items():
            if hasattr(torch.ops.c10d, name):
                kernel = _kernel(torch, getattr(torch.ops.c10d, name).default, operator)
                library.impl(name, _hidden_from_dynamo(torch, kernel), "BackendSelect", with_keyset=True)
        c10d.Work.wait = _hidden_from_dynamo(torch, _noting_wait(c10d.Work.wait))
        for name in ("send", "recv", "recv_anysource"):
            method = _noting_transfer(getattr(c10d.ProcessGroup, name))
            setattr(c10d.ProcessGroup, name, _hidden_from_dynamo(torch, method))
        pose.finders.append(torch_waits.find)
        swallowing.follow(torch.OutOfMemoryError)
    except Exception as error:
        complain(f"torch {torch.__version__}'s collectives are not watched: {error!r}")


def _kernel(torch: Any, overload: Any, operator: Operator) -> Any:
    redispatch = overload._handle.redispatch_boxed
    below = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)
    names = [argument.name for argument in overload._schema.arguments]
    group_at, unbox = names.index("process_group"), torch._C._distributed_c10d.ProcessGroup.unbox
    operation, data_at, root_at = operator
    is_transfer, is_monitored = operation in ("send", "recv"), operation == "monitored_barrier"

    def _record(book: ledger.Ledger, arguments: Any) -> Any:
        tensors = tensors_in(arguments[data_at])
        sequence = torch_groups.sequence_of(unbox(arguments[group_at]), tensors[0].device)
        if sequence is None:
            return None
        if tensors[0].is_cuda and torch.cuda.is_current_stream_capturing():
            return None  # it is not issued now, and its replays do not come this way
        group = sequence.inbox if operation == FROM_ANY else sequence.group
        if is_transfer:
            group = sequence.channel(operation == "send", *arguments[2:4])
        root = None if root_at is None else sequence.members[arguments[root_at]]
        facts = (operation, root, tensors[0].dtype, tuple([tensor.shape for tensor in tensors]))
        return group and book.record(group, facts, describe)

    def _collective(keys: Any, *arguments: Any) -> Any:
        if (book := ledger.current) is None:
            return redispatch(keys & below, *arguments)
        thread = get_ident()
        book.latest.pop(thread, None)
        try:
            step = _record(book, arguments)
        except Exception:  # torch refuses such arguments too, and says why
            step = None
        if not step or thread in book.inside or (is_monitored and arguments[3] < ledger.PROBING_MILLISECONDS):
            return redispatch(keys & below, *arguments)
        # NCCL connects at a group's first collective, and blocks here until all have come.
        book.inside[thread] = step
        try:
            return redispatch(keys & below, *arguments)
        except Exception:
            book.retract(*step)
            raise
        finally:
            book.inside.pop(thread, None)

    return _collective


def _noting_transfer(method: Any) -> Any:
    @functools.wraps(method)
    def _transfer(*arguments: Any, **options: Any) -> Any:
        work = method(*arguments, **options)
        if work is not None and ledger.current and (step := ledger.current.latest.get(get_ident())):
            _transfers[work] = step
        return work

    return _transfer


def _noting_wait(wait: Any) -> Any:
    @functools.wraps(wait)
    def _wait(work: Any, *limit: Any, **options: Any) -> Any:
        thread = get_ident()
        if (
            (book := ledger.current) is None
            or thread in book.inside
            or any(map(ledger.is_brief, (*limit, *options.values())))
        ):
            return wait(work, *limit, **options)
        # A synchronous call waits for what it has just issued. Another handle's collective is not known.
        is_synchronous = sys._getframe(1).f_code.co_filename.endswith("/distributed_c10d.py")
        book.inside[thread] = _transfers.get(work) or (
            book.latest.pop(thread, None) if is_synchronous else None
        )
        try:
            return wait(work, *limit, **options)
        finally:
            book.inside.pop(thread, None)

    return _wait


def _hidden_from_dynamo(torch: Any, function: Any) -> Any:
    """Within a compiled region, dynamo would take each Python frame that it meets for more to compile."""
    frames = torch._C._dynamo.eval_frame
    if hasattr(frames, "set_code_exec_strategy"):
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    else:
        frames.skip_code(function.__code__)
    function._torchdynamo_disable = True
    return function
