"""What ranks must agree on in each of torch's collectives, by the arguments of its operator."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from ...recorder import Call


class Operator(NamedTuple):
    """`data` is the index of the argument whose tensors are compared, and `root` that of the root's rank."""

    operation: str
    data: int = 0
    root: "int | None" = None


FROM_ANY = "recv from any rank"
# A list with a tensor for each rank is compared where there is one, since its sizes may be uneven.
OPERATORS = {
    "allreduce_": Operator("all_reduce"),
    "allreduce_coalesced_": Operator("all_reduce"),
    "broadcast_": Operator("broadcast", root=2),
    "reduce_": Operator("reduce", root=3),
    "allgather_": Operator("all_gather"),
    "_allgather_base_": Operator("all_gather"),
    "allgather_coalesced_": Operator("all_gather"),
    "allgather_into_tensor_coalesced_": Operator("all_gather"),
    "reduce_scatter_": Operator("reduce_scatter", 1),
    "_reduce_scatter_base_": Operator("reduce_scatter", 1),
    "reduce_scatter_tensor_coalesced_": Operator("reduce_scatter", 1),
    "gather_": Operator("gather", 1, root=3),
    "gather_into_tensor_": Operator("gather", 1, root=3),
    "scatter_": Operator("scatter", root=3),
    "alltoall_": Operator("all_to_all", 1),
    "alltoall_base_": Operator("all_to_all", 1),
    "barrier": Operator("barrier"),
    "monitored_barrier_": Operator("monitored_barrier"),
    "send": Operator("send"),
    "recv_": Operator("recv"),
    "recv_any_source_": Operator(FROM_ANY),
}
# Operators of the same namespace that involve no other rank.
LOCAL_OPERATORS = ("check_for_nan",)
# By the number of a ReduceOp. A sum with a factor may stand for a sum or an average, so it is left open.
REDUCTIONS = ("sum", "avg", "product", "min", "max", "band", "bor", "bxor", "")
_SHAPES_SHOWN = 3


def tensors_in(data: Any) -> "list[Any]":
    if type(data) is not list:
        return [data]
    return [tensor for part in data for tensor in part] if data and type(data[0]) is list else data


def describe(facts: "tuple[str, int | None, Any, tuple[Any, ...]]", reduction: str = "") -> Call:
    """From the operation, its root, the first tensor's dtype, and all shapes."""
    operation, root, dtype, shapes = facts
    if operation.endswith("barrier"):
        return Call(operation, operation)
    dtype = str(dtype).rpartition(".")[2]
    sizes = [math.prod(shape) for shape in shapes]
    # A length that differs on each rank would make every ledger unlike the others, and costly to compare.
    detail = _detail(dtype, [("*", *shape[1:]) for shape in shapes] if operation == "all_to_all" else shapes)
    if operation in ("send", "recv"):  # a receiver may rightly offer more room, or another type
        return Call(operation, "transfer", detail=detail)
    family = operation
    if root is not None:
        operation = family = f"{operation} {'to' if operation in ('reduce', 'gather') else 'from'} {root}"
    if operation == "all_to_all":  # its parts may be ragged
        return Call(operation, family, dtype if any(sizes) else "", detail=detail)
    # Elements are added up by their place in memory, so that [2, 3] with [3, 2] gives nonsense.
    axes = [length for length in shapes[0] if length != 1]
    form = str(axes) if operation.partition(" ")[0].endswith("reduce") and len(axes) > 1 else ""
    # For booleans, several reductions are one and the same.
    return Call(
        operation, family, f"{dtype} {sum(sizes)}", form, detail, "" if dtype == "bool" else reduction
    )


def _detail(dtype: str, shapes: "Sequence[Sequence[object]]") -> str:
    texts = [f"{dtype}[{', '.join(map(str, shape))}]" for shape in shapes]
    if len(set(texts)) == 1 < len(texts):
        return f"{len(texts)} x {texts[0]}"
    return ", ".join(texts[:_SHAPES_SHOWN]) + ", ..." * (len(texts) > _SHAPES_SHOWN)
