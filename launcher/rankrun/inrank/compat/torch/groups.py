"""Follows torch's worlds and process groups as they are made and destroyed."""

import functools
import inspect
import os
import sys
import urllib.parse
import weakref
from collections import Counter
from collections.abc import Sequence
from typing import Any

from ... import call_sites, gaps, job_size, recorder
from ...import_hooks import AT_START
from ...recorder import Call, Group, World
from . import flight_recorder

_ON_THE_HOST = ("gloo", "mpi")


class GroupSequence:
    """A process group's collectives through one backend, and its channels between two ranks.

    `recorder_id` is its number in the Flight Recorder, if that follows it on a device.
    """

    def __init__(self, world: World, name: str, members: "list[int]", implementation: Any) -> None:
        backend = implementation.name().lower()
        self.name, self.members, self.on_device = name, members, backend not in _ON_THE_HOST
        self.world, self.channels = world, dict[tuple[int, int, int], "Group | None"]()
        self.recorder_id = _recorder_id(implementation, backend) if self.on_device else ""
        self.is_destroyed = False
        self._label = f"{name}:{backend}:{_made[world.number, name, backend]}"
        _made[world.number, name, backend] += 1  # a destroyed group's name may be given again
        timeout = getattr(getattr(implementation, "options", None), "_timeout", None)
        self._brief = recorder.is_brief(timeout, recorder.RECOVERABLE_MILLISECONDS)
        self.group = self._group(self._label, members, "device" if self.on_device else "host")

    @property
    def groups(self) -> "list[Group]":
        """Its own and its channels, if they have carried a call."""
        return [each for each in (self.group, *list(self.channels.values())) if each and each.position]

    def channel(self, sends: bool, peer: int, tag: int) -> "Group | None":
        ends = (self.world.rank, self.members[peer])
        key = (*(ends if sends else ends[::-1]), 0 if self.on_device else tag)  # NCCL ignores tags
        if key not in self.channels and ends[0] != ends[1]:
            name = "{}:{}>{}#{}".format(self._label, *key)
            if channel := self._group(name, ends, "channel"):
                self.channels[key] = channel
        return self.channels.get(key)

    @functools.cached_property
    def inbox(self) -> "Group | None":
        """For what this rank receives from any source."""
        return self._group(f"{self._label}:any>{self.world.rank}#0", self.members, "channel")

    def _group(self, name: str, members: "Sequence[int]", pace: str) -> "Group | None":
        book = recorder.current
        return book.group(self.world, name, members, pace, self._brief, self.on_device) if book else None


def _recorder_id(implementation: Any, backend: str) -> str:
    if reason := flight_recorder.why_off(backend, sys.modules["torch"].__version__):
        gaps.report(
            f"the watch cannot use torch's Flight Recorder: {reason}\n"
            "It still sees calls that differ or are missing. A hang in which every rank has issued its calls "
            "may be reported late, and without its cause."
        )
        return ""
    return str(getattr(getattr(implementation, "wrapped_pg", implementation), "uid", ""))


_made: "Counter[tuple[int, str, str]]" = Counter()
_world: "World | None" = None
# Groups with a rendezvous of their own, as from a trainer to an inference server. Their ranks are not ours.
_foreign: "weakref.WeakSet[Any]" = weakref.WeakSet()
# Weak, since a group closes its connections when it is freed. Then by device type, or by backend.
sequences: "weakref.WeakKeyDictionary[Any, dict[str, GroupSequence | None]]" = weakref.WeakKeyDictionary()


def sequence_of(process_group: Any, device: Any) -> "GroupSequence | None":
    """None for a group that torch does not list, or that nobody else is in."""
    known = sequences.setdefault(process_group, {})
    if device.type not in known:
        known[device.type] = None
        c10d = sys.modules["torch.distributed.distributed_c10d"]
        ranks = c10d._world.pg_group_ranks.get(process_group, {})
        if not _world or len(ranks) < 2 or process_group in _foreign or device.type == "meta":
            return None
        try:
            implementation = process_group._get_backend(device)
        except RuntimeError:  # torch refuses the call too, and says why
            return None
        if (backend := implementation.name().lower()) != "fake":
            if backend not in known:
                members = sorted(ranks, key=ranks.get)
                known[backend] = GroupSequence(_world, process_group.group_name, members, implementation)
            known[device.type] = known[backend]
    return known[device.type]


def adapt(c10d: Any, on_first_world: Any) -> None:
    initialise, make, destroy = (
        c10d.init_process_group,
        c10d._new_process_group_helper,
        c10d.destroy_process_group,
    )

    @functools.wraps(initialise)
    def _join(*arguments: Any, **options: Any) -> Any:
        global _world
        if c10d.is_initialized():  # it will refuse
            return initialise(*arguments, **options)
        _world, given = None, _bound(initialise, arguments, options)
        with recorder.guard:
            _world = _claim(given, on_first_world)
        join = functools.partial(initialise, *arguments, **options)
        brief = recorder.is_brief(given.get("timeout"), recorder.RECOVERABLE_MILLISECONDS)
        book = recorder.current
        result = book.rendezvous(_world, "init_process_group", join, brief) if _world and book else join()
        with gaps.Guard("the world is not compared with the plan"):
            is_chosen = given.get("world_size", -1) != -1 and call_sites.is_called_by_the_script(
                sys._getframe()
            )
            if is_chosen or "world_size=" in str(given.get("init_method")) or given.get("backend") == "fake":
                job_size.excuse()
            elif AT_START.get("RANKRUN_RANK_RUNTIME") != "jax":
                job_size.compare("torch", c10d.get_world_size())
        return result

    @functools.wraps(make)
    def _make(*arguments: Any, **options: Any) -> Any:
        given = _bound(make, arguments, options)
        members, book = given.get("global_ranks_in_group"), recorder.current
        if not members and sys._getframe(1).f_globals is not vars(c10d):
            made = make(*arguments, **options)
            _foreign.add(made[0])
            return made
        if not (_world and book and members and _world.rank in members and len(members) > 1):
            return make(*arguments, **options)
        name, call = f"new_group {given.get('group_name')}", Call("new_group", "new_group")
        brief = recorder.is_brief(given.get("timeout"), recorder.RECOVERABLE_MILLISECONDS)
        return book.connect(_world, name, sorted(members), call, lambda: make(*arguments, **options), brief)

    @functools.wraps(destroy)
    def _leave(group: Any = None) -> Any:
        is_all = group in (None, c10d.GroupMember.WORLD)
        if _world and recorder.current and is_all:
            recorder.current.leave(_world)
        result = destroy(group)
        # Whatever was unfinished on the device has now been aborted.
        for each, known in list(sequences.items()):
            for sequence in filter(None, known.values()):
                sequence.is_destroyed |= is_all or each is group
        return result

    c10d.init_process_group, c10d._new_process_group_helper, c10d.destroy_process_group = _join, _make, _leave


def _bound(function: Any, arguments: Any, options: Any) -> "dict[str, Any]":
    try:
        return dict(inspect.signature(function).bind(*arguments, **options).arguments)
    except TypeError:  # the function itself says so better
        return {}


def _claim(given: "dict[str, Any]", on_first_world: Any) -> "World | None":
    """None where we cannot tell which processes are meant to meet."""
    try:
        url = urllib.parse.urlparse(given.get("init_method") or "env://")
        query = dict(urllib.parse.parse_qsl(url.query))
        stated = {name: query.get(name, given.get(name, -1)) for name in ("world_size", "rank")}
        size, rank = (int(os.environ[name.upper()] if n == -1 else n) for name, n in stated.items())
    except (LookupError, ValueError, TypeError, AttributeError):  # torch refuses such arguments too
        return None
    if size < 2 or str(given.get("backend")) in ("fake", "mpi", "xla") or url.scheme == "xla":
        return None
    try:
        host, place = _meeting_place(given.get("store"), url)
    except (LookupError, ValueError):
        return None
    except AttributeError:
        gaps.report(
            "a process group that meets through a store with neither a port nor a file is not watched"
        )
        return None
    if (book := recorder.begin()) is None:
        return None
    on_first_world()
    return book.claim("torch", place, size, rank, host=host)


def _meeting_place(store: Any, url: urllib.parse.ParseResult) -> "tuple[str, str]":
    """Hosts may spell one address in several ways, so a world is known by its port, or by its file."""
    if store is not None:
        while hasattr(store, "underlying_store"):
            store = store.underlying_store
        return (store.host, str(store.port)) if hasattr(store, "port") else ("", store.path)
    if url.scheme == "env":
        return os.environ["MASTER_ADDR"], os.environ["MASTER_PORT"].strip()
    return (url.hostname or "", str(url.port)) if url.scheme == "tcp" else ("", url.path)
