"""Passes the values of small tensors between the rehearsed ranks, through their journals."""

import base64
from typing import Any

import torch

from rankrun.rehearsal.worker import journal
from rankrun.rehearsal.worker.torch.groups import Group
from rankrun.rehearsal.worker.torch.storages import facts_of

_MOST_SHARED_BYTES = 1 << 20
_MOST_OFFERED_ELEMENTS = 64
_REDUCTIONS = {"SUM": torch.sum, "MIN": torch.amin, "MAX": torch.amax}


def have_values(tensors: list[Any]) -> bool:
    size = sum(each.numel() * each.element_size() for each in tensors)
    return size <= _MOST_SHARED_BYTES and not any(facts_of(each).hollow for each in tensors)


def packed(tensors: list[Any]) -> dict[str, Any]:
    if not have_values(tensors):
        return {}
    values = b"".join(
        bytes(each.clone().reshape(-1).view(torch.uint8).tolist()) for each in tensors if each.numel()
    )
    return {
        "values": base64.b64encode(values).decode(),
        "imaginary": any(facts_of(t).imaginary for t in tensors),
    }


def unpack(event: dict[str, Any] | None, tensors: list[Any]) -> None:
    values = bytearray(base64.b64decode(event.get("values", ""))) if event else b""
    sizes = [each.numel() * each.element_size() for each in tensors]
    if event is None or not values or len(values) != sum(sizes):
        return
    for tensor, piece in zip(tensors, torch.frombuffer(values, dtype=torch.uint8).split(sizes), strict=True):
        tensor.copy_(piece.clone().view(tensor.dtype).view(tensor.shape))
        if facts_of(tensor).size == piece.numel():
            facts_of(tensor).imaginary = event["imaginary"]


def offer(tensors: list[Any], combining: str) -> dict[str, Any]:
    """A rank's part in reducing or gathering the flags, counts and sizes by which scripts keep in step."""
    is_a_count = len(tensors) == 1 and tensors[0].numel() <= _MOST_OFFERED_ELEMENTS
    is_true = is_a_count and not facts_of(tensors[0]).imaginary
    return packed(tensors) if is_true and combining in (*_REDUCTIONS, "all_gather") else {}


def combine_offers(
    group: Group, key: str, own: dict[str, Any], like: Any, results: list[Any], combining: str
) -> None:
    """On rank 0, for all. A member that is not rehearsed, or has nothing to offer, is taken to be like it."""
    offers = {
        rank: (journal.from_peer(rank, key) or {}).get("offer") for rank in journal.peers_among(group.members)
    }
    parts: dict[int, Any] = {}
    for rank, theirs in {0: own, **offers}.items():
        if theirs:
            unpack(theirs, [parts.setdefault(rank, like.clone())])
    whole = torch.stack([parts.get(rank, parts[0]) for rank in group.members])
    pieces = whole.unbind() if len(results) > 1 else [_REDUCTIONS.get(combining, torch.flatten)(whole, 0)]
    for result, piece in zip(results, pieces, strict=True):
        result.copy_(piece.reshape(result.shape))
        facts_of(result).imaginary = len(parts) < len(group.members)
    journal.write("combined", key=f"{key} combined", **packed(results))


def take_results(giver: int, key: str, results: list[Any]) -> None:
    """A giver that has made an offer has the results only once it has combined everyone's."""
    event = journal.from_peer(giver, key)
    if event and event.get("offer"):
        event = journal.from_peer(giver, f"{key} combined")
    unpack(event, results)
