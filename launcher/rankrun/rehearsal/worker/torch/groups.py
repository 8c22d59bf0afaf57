"""Process groups without peers, which answer to the backend's name that the script asked for."""

import functools
import inspect
import re
import threading
import types
from collections import Counter
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from rankrun.rehearsal.worker import journal
from rankrun.rehearsal.worker.torch.storages import facts_within
from rankrun_preflight.ranksets import format_ranks

_WITH_OBJECTS = ("all_gather_object", "gather_object", "broadcast_object_list", "scatter_object_list")
_PIPELINE = re.compile(r"(?:^|_)(?:pp|pipe|pipeline|stages?)(?:_|$)", re.IGNORECASE)


class Group(NamedTuple):
    name: str  # the same on every member
    members: Sequence[int]
    on_device: bool
    is_pipeline: bool
    is_brief: bool  # it times out within a minute

    def lead(self) -> "Group":
        """The one whose ranks are rehearsed: rank 0's pipeline stands for those beside it."""
        if not self.is_pipeline:
            return self
        members = [member - min(self.members) for member in self.members]
        return self._replace(name=f"{format_ranks(members)}/{self.name.rpartition('/')[2]}", members=members)


class _AbsentNccl:
    """For scripts that tune NCCL, in a build without it."""

    class Options:
        def __init__(self, **options: Any) -> None:
            self.config = types.SimpleNamespace()


_groups: dict[str, Group] = {}
_made: Counter[str] = Counter()
_within = threading.local()


def group_of(process_group: Any) -> Group:
    return _groups[process_group.group_name]


def passes_objects() -> bool:
    return bool(getattr(_within, "objects", False))


def is_blocking() -> bool:
    return bool(getattr(_within, "blocking", False))


def name_of(reduction: Any) -> str:
    return str(dist.ReduceOp.RedOpType(reduction.op()).name)


def adapt() -> None:
    from torch.testing._internal.distributed import fake_pg  # noqa: F401  registers the backend

    _replace("init_process_group", _joining_nobody)
    _replace("_new_process_group_helper", _faking)
    _replace("is_nccl_available", lambda _: lambda: journal.role.kind == "gpu")
    _replace("_set_pg_timeout", lambda _: lambda *args, **kwargs: None)
    if not hasattr(c10d, "ProcessGroupNCCL"):
        c10d.default_pg_nccl_timeout = c10d.default_pg_timeout
        c10d.ProcessGroupNCCL = dist.ProcessGroupNCCL = _AbsentNccl
    _replace("monitored_barrier", lambda _: lambda group=None, *args, **kwargs: dist.barrier(group))
    _replace("recv", functools.partial(_marking, "blocking"))
    for name in (*_WITH_OBJECTS, "send_object_list", "recv_object_list"):
        _replace(name, functools.partial(_marking, "objects"))
    _replace("_object_to_tensor", _on_the_host)
    _replace("_tensor_to_object", _noting_imaginary)


def _replace(name: str, wrap: Callable[[Any], Any]) -> None:
    original = getattr(c10d, name)
    replacement = functools.wraps(original)(wrap(original))
    for module in (c10d, dist, dist.device_mesh):
        if getattr(module, name, None) is original:
            setattr(module, name, replacement)


def _joining_nobody(original: Any) -> Any:
    def init_process_group(*args: Any, **kwargs: Any) -> Any:
        asked, role = inspect.signature(original).bind(*args, **kwargs).arguments, journal.role
        size, rank = asked.get("world_size", -1), asked.get("rank", -1)
        backend = str(asked.get("backend") or ("nccl" if role.kind == "gpu" else "gloo")).lower()
        if size not in (-1, role.world_size) or rank not in (-1, role.rank):
            raise NotImplementedError(f"the script forms a world of its own, as rank {rank} of {size}")
        original(
            "fake",
            world_size=role.world_size,
            rank=role.rank,
            store=dist.HashStore(),
            timeout=asked.get("timeout"),
        )
        _name_backend(c10d._get_default_group(), backend)

    return init_process_group


def _faking(original: Any) -> Any:
    names = list(inspect.signature(original).parameters)

    def new_group(*args: Any, **kwargs: Any) -> Any:
        given = dict(zip(names, args, strict=False)) | kwargs
        backend = str(given["backend"])
        left_out = {name: None for name in ("backend_options", "pg_options", "device_id") if name in given}
        group, store = original(**given | left_out | {"backend": dist.Backend("fake")})
        if isinstance(group, dist.ProcessGroup):
            members = list(given["global_ranks_in_group"] or range(given["group_size"]))
            _made[ranks := format_ranks(members)] += 1
            is_pipeline = bool(_PIPELINE.search(str(given.get("group_desc"))))
            is_brief = (given.get("timeout") or timedelta.max) <= timedelta(minutes=1)
            _groups[group.group_name] = Group(
                f"{ranks}/{_made[ranks]}", members, False, is_pipeline, is_brief
            )
            _name_backend(group, backend)
            for member in members if is_pipeline and 0 in members else ():
                journal.wants(member, is_stage=True)
        return group, store

    return new_group


def _name_backend(group: Any, backend: str) -> None:
    c10d._world.pg_map[group] = (backend, c10d._world.pg_map[group][1])
    _groups[group.group_name] = _groups[group.group_name]._replace(on_device="nccl" in backend)


def _marking(flag: str, original: Any) -> Any:
    def marked(*args: Any, **kwargs: Any) -> Any:
        before = getattr(_within, flag, False)
        setattr(_within, flag, True)
        try:
            return original(*args, **kwargs)
        finally:
            setattr(_within, flag, before)

    return marked


def _on_the_host(original: Any) -> Any:
    return lambda value, device, *rest: original(value, torch.device("cpu"), *rest)


def _noting_imaginary(original: Any) -> Any:
    def tensor_to_object(tensor: Any, *rest: Any) -> Any:
        if facts_within(tensor).imaginary:
            journal.read_imaginary()
        return original(tensor, *rest)

    return tensor_to_object
