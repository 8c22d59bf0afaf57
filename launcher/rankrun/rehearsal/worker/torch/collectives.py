"""Records each collective, and gives it a plausible result: rank 0's, or else as if all ranks were alike."""

from dataclasses import dataclass
from typing import Any

import torch

from rankrun.inrank.compat.torch.calls import FROM_ANY, OPERATORS, describe
from rankrun.inrank.recorder import Call
from rankrun.rehearsal.worker import journal
from rankrun.rehearsal.worker.torch import groups, sharing
from rankrun.rehearsal.worker.torch.storages import facts_of, tensors_in

NAMESPACES = ("c10d", "_c10d_functional", "_c10d_functional_autograd", "_dtensor")
_IDLE = ("wait_tensor", "_wrap_tensor_autograd", "check_for_nan")
_LEAVE_ALL_ALIKE = ("broadcast", "all_reduce", "all_gather")
_BUCKET_BYTES = 64 << 10
_awaited: list[tuple[int, str, list[Any]]] = []


@dataclass(frozen=True)
class _Collective:
    """A call in which all of a group take part. One that works in place has no `sources`."""

    group: groups.Group
    operation: str
    root: int | None
    reduction: str  # of a reduce or an all-reduce, such as SUM
    results: list[Any]
    sources: list[Any]

    @property
    def is_barrier(self) -> bool:
        return self.operation.endswith("barrier")

    @property
    def inputs(self) -> list[Any]:
        return self.sources or self.results

    @property
    def combining(self) -> str:
        return self.reduction if self.operation == "all_reduce" else self.operation


def adapt() -> None:
    """A receive is filled only when it is waited for, since the send that answers it may need one of ours."""
    wait = torch.distributed.Work.wait

    def wait_and_receive(*args: Any, **kwargs: Any) -> Any:
        while _awaited:
            rank, key, tensors = _awaited.pop(0)
            sharing.unpack(journal.from_peer(rank, key), [each.detach() for each in tensors])
        return wait(*args, **kwargs)

    torch.distributed.Work.wait = wait_and_receive


def is_basic(operator: Any) -> bool:
    """The others, which are functional, allocate their results and then call these."""
    name = operator.overloadpacket.__name__
    return (operator.namespace == "c10d" and name in OPERATORS) or name in _IDLE


def issue(operator: Any, args: Any) -> Any:
    if (name := operator.overloadpacket.__name__) in _IDLE:
        return args[0] if operator._schema.returns else None
    operation, data_at, root_at = OPERATORS[name]
    at = next(index for index, each in enumerate(operator._schema.arguments) if each.name == "process_group")
    group = groups.group_of(torch._C._distributed_c10d.ProcessGroup.unbox(args[at]))
    data = tensors_in([args[data_at]]) or tensors_in(args[:at])
    results, sources = tensors_in(args[:1]), tensors_in(args[1:at])
    if group.on_device and not operation.endswith("barrier"):
        for tensor in (*results, *sources):
            if facts_of(tensor).size > _BUCKET_BYTES:  # DDP allocates its buckets out of our sight
                facts_of(tensor).place_on_device()
    root = None if root_at is None else group.members[args[root_at]]
    call = describe((operation, root, data[0].dtype if data else None, tuple(each.shape for each in data)))
    if operation in ("send", "recv"):
        _transfer(group, operation, args[2], args[3], call, results)
    elif operation == FROM_ANY:
        journal.read_imaginary()
    else:
        reduction = groups.name_of(args[at + 1]) if operation in ("all_reduce", "reduce") else ""
        _among_all(_Collective(group, operation, root, reduction, results, sources), call)
    return _returned(operator, name, args)


def _among_all(collective: _Collective, call: Call) -> None:
    """Every rank first makes up a result. Where all would get the same, one rank's then replaces it."""
    group, results, rank = collective.group, collective.results, journal.role.rank
    offer = _offer(collective)  # before the result overwrites it
    _make_up_results(collective)
    if len(group.members) == 1:
        return
    giver = _giver(collective)
    shared = sharing.packed(results) if rank == giver and not collective.is_barrier else {}
    position = journal.collective(group.name, group.members, call, group.is_brief, offer=offer, **shared)
    key = f"{group.name} {position}"
    if rank == giver:
        if offer:
            sharing.combine_offers(group, key, offer, collective.inputs[0], results, collective.combining)
    elif giver is not None and (collective.is_barrier or sharing.have_values(results)):
        sharing.take_results(giver, key, results)


def _offer(collective: _Collective) -> dict[str, Any]:
    is_ragged = len({each.numel() for each in collective.results}) > 1
    if is_ragged or groups.passes_objects():
        return {}
    return sharing.offer(collective.inputs, collective.combining)


def _giver(collective: _Collective) -> int | None:
    """The rank whose result all take, if it is at hand. Only for its objects does a root join the cast."""
    giver = collective.root or 0
    leaves_all_alike = collective.is_barrier or collective.operation in _LEAVE_ALL_ALIKE
    if not leaves_all_alike or giver not in collective.group.members:
        return None
    is_at_hand = giver in (0, journal.role.rank) or groups.passes_objects() or journal.peers_among([giver])
    return giver if is_at_hand else None


def _make_up_results(collective: _Collective) -> None:
    """As if every member had given what this rank has."""
    if collective.operation == "broadcast" and collective.root == journal.role.rank:
        return
    results, sources, size = collective.results, collective.sources, len(collective.group.members)
    for tensor in results:
        facts_of(tensor).imaginary |= size > 1 or any(facts_of(each).imaginary for each in sources)
    if not sharing.have_values([*results, *sources]):
        return
    for index, result in enumerate(results):
        if sources:
            _fill_with_copies(result, sources[index * len(sources) // len(results)])
        elif collective.reduction == "SUM" and size > 1 and result.dtype != torch.bool:
            result.mul_(size)


def _fill_with_copies(result: Any, source: Any) -> None:
    if source.numel() and result.numel():
        repeated = source.reshape(-1).repeat(-(-result.numel() // source.numel()))
        result.copy_(repeated[: result.numel()].view(result.shape))


def _transfer(
    group: groups.Group, operation: str, peer: int, tag: int, call: Call, tensors: list[Any]
) -> None:
    """`peer` is a place in the group."""
    own, lead = group.members.index(journal.role.rank), group.lead()
    sender, receiver = (own, peer) if operation == "send" else (peer, own)

    def channel(within: groups.Group) -> str:
        return f"{within.name} {within.members[sender]}>{within.members[receiver]}#{tag}/"

    pair = sorted([group.members[own], group.members[peer]])
    sent = sharing.packed(tensors) if operation == "send" else {}
    position = journal.collective(channel(group), pair, call, group.is_brief, **sent)
    journal.wants(lead.members[peer])
    if operation == "recv":
        for tensor in tensors:
            facts_of(tensor).imaginary = True
            if sharing.have_values([tensor]):
                tensor.fill_(tensor.is_floating_point())
        # Shapes and objects travel as integers. Nothing depends on an activation's values.
        if sharing.have_values(tensors) and (groups.is_blocking() or not tensors[0].is_floating_point()):
            _awaited.append((lead.members[peer], f"{channel(lead)} {position}", tensors))


def _returned(operator: Any, name: str, args: Any) -> Any:
    """The outputs, where the operator returns them, and work that is done."""
    if not operator._schema.returns:
        return None
    future = torch.futures.Future()
    future.set_result(list(args[0]) if name == "allreduce_" else [])  # DDP reads its bucket from there
    work = torch._C._distributed_c10d._create_work_from_future(future).boxed()
    return (args[0], work) if len(operator._schema.returns) == 2 else work
