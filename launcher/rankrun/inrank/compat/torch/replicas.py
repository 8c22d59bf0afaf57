"""Fingerprints the parameters that must be equal on several ranks, just before an optimizer updates them.

Those are the parameters of DDP, of FSDP's hybrid sharding, and DTensors along their replicated dimensions.
Buffers and all other parameters are a rank's own business.
"""

import functools
import sys
import weakref
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

from ... import hook, import_hooks, observations, recorder
from . import dynamo, fingerprints, groups, loaders

_MAX_OPTIMIZERS, _MAX_OPTIMIZERS_EVER, _MAX_RATES = 8, 256, 4
# DDP's communication hooks that give every rank the same gradients. With another, they may rightly differ.
_AVERAGING_HOOKS = ("allreduce_hook", "compress_hook", "powerSGD_hook", "compress_wrapper_hook")
_detector = observations.Detector("replicas are not compared", "replicas-differ", "replica-departed")


class _Wrapping:
    """What we know of one DDP or FSDP wrapper. `as_wrapped` identifies the parameters that it trains."""

    def __init__(self, wrapper: Any, group: Any) -> None:
        self.site, self.group = observations.caller(), weakref.ref(group)
        self.is_ddp = hasattr(wrapper, "require_backward_grad_sync")
        self.peers = tuple(sys.modules["torch.distributed"].get_process_group_ranks(group))
        named = wrapper.module.named_parameters() if self.is_ddp else ()
        self.as_wrapped = {name: (id(p), p.dtype, p.device) if p.requires_grad else None for name, p in named}
        self.synced = self.unsynced = 0  # forward passes outside and within `no_sync`
        self.trains_locally = False

    def position(self) -> int:
        """How many collectives its group has issued, which is the same on all ranks at the same step."""
        known = groups.sequences.get(self.group(), {}) if self.group() else {}
        return sum(each.group.position for each in set(known.values()) if each and each.group)


class _Replica(NamedTuple):
    name: str
    tensor: Any
    doubt: str  # why it may not stay equal


class _Set(NamedTuple):
    """The parameters that one optimizer trains and that the same ranks share."""

    peers: "tuple[int, ...]"
    wrapping: "_Wrapping | None"  # that of DDP
    is_exact: bool  # all get the same gradients, bit for bit


class _Steps:
    def __init__(self) -> None:
        self.schedule, self.name = observations.Schedule(), ""
        # The DDP wrappers that it trains, each with its two counts of forward passes at the last step.
        self.forwards: dict[_Wrapping, tuple[int, int]] = {}

    def look_for_local_sgd(self, has_closure: bool) -> None:
        """In local SGD, all of a step's forward passes are within `no_sync`. A closure has yet to run one."""
        for wrapping, (synced, unsynced) in self.forwards.items():
            if wrapping.unsynced > unsynced and wrapping.synced == synced:
                wrapping.trains_locally |= self.schedule.step > 0 or not has_closure
            self.forwards[wrapping] = wrapping.synced, wrapping.unsynced


_wrappings: "weakref.WeakKeyDictionary[Any, _Wrapping]" = weakref.WeakKeyDictionary()
# The modules that tensor parallelism was applied to, with their meshes.
_parallelized: "weakref.WeakKeyDictionary[Any, Any]" = weakref.WeakKeyDictionary()
# The keys are ids, since an optimizer need not be hashable.
_optimizers: "dict[int, _Steps]" = {}
_optimizers_seen = 0


def install(torch: Any) -> None:
    on_step = dynamo.preceded_by(torch, _on_step, lambda *_: None)
    sys.modules["torch.optim.optimizer"].register_optimizer_step_pre_hook(on_step)
    hook.before_python_ends.append(_finish)
    if not _detector.is_on:
        return
    _follow_wrappers(torch.nn.parallel.DistributedDataParallel, "_ddp_init_helper")
    import_hooks.adapt_after_import("torch.distributed.fsdp.fully_sharded_data_parallel", _follow_fsdp)


def _follow_fsdp(module: Any) -> None:
    _follow_wrappers(module, "_init_state_dict_state")


def _follow_wrappers(owner: Any, name: str) -> None:
    """Wraps a late step of a wrapper's constructor. Libraries inspect the code of the constructor itself."""
    initialize = getattr(owner, name)

    @functools.wraps(initialize)
    def initialize_and_note(self: Any, *arguments: Any, **options: Any) -> Any:
        result = initialize(self, *arguments, **options)
        with _detector, fingerprints.unseen():
            strategy = getattr(vars(self).get("sharding_strategy"), "name", "NO_SHARD")
            group = self.process_group if strategy == "NO_SHARD" else vars(self).get("_inter_node_pg")
            if group is not None and groups.is_of_the_job(group):
                _wrappings[self] = _Wrapping(self, group)
        return result

    setattr(owner, name, initialize_and_note)


def adapt_tensor_parallelism(api: Any) -> None:
    parallelize = api.parallelize_module

    @functools.wraps(parallelize)
    def parallelize_module(module: Any, *arguments: Any, **options: Any) -> Any:
        with _detector:
            _parallelized[module] = arguments[0] if arguments else options.get("device_mesh")
        return parallelize(module, *arguments, **options)

    api.parallelize_module = parallelize_module


def _finish() -> None:
    with _detector:
        fingerprints.finish_those_ready()


def count_forward(wrapper: Any) -> None:
    if _detector.is_on:
        with _detector:
            if wrapping := _wrappings.get(wrapper):
                wrapping.synced += bool(wrapper.require_backward_grad_sync)
                wrapping.unsynced += not wrapper.require_backward_grad_sync


def _on_step(arguments: Any, _: Any) -> None:
    """This runs at every step of every optimizer, with the arguments of its hook."""
    if loaders.feed.loader:
        loaders.note_step()
    if not (recorder.current and _detector.is_on):
        return
    with _detector:
        optimizer, given, options = arguments
        if fingerprints.unfinished:
            fingerprints.finish_those_ready()
        if not (steps := _optimizers.get(id(optimizer)) or _follow_optimizer(optimizer)):
            return
        if is_due := steps.schedule.advance():
            steps.forwards = {each: steps.forwards.get(each, (0, 0)) for each in _ddp_wrappings_of(optimizer)}
        steps.look_for_local_sgd(has_closure=len(given) > 1 or bool(options))
        if is_due and (world := groups.current_world()) and not fingerprints.is_capturing():
            with fingerprints.unseen():
                _sample(world, optimizer, steps)


def _ddp_wrappings_of(optimizer: Any) -> "Iterator[_Wrapping]":
    trained = {id(each) for group in optimizer.param_groups for each in group["params"]}
    for wrapper, wrapping in list(_wrappings.items()):
        if wrapping.is_ddp and not trained.isdisjoint(map(id, wrapper.module.parameters())):
            yield wrapping


def _follow_optimizer(optimizer: Any) -> "_Steps | None":
    global _optimizers_seen
    if len(_optimizers) >= _MAX_OPTIMIZERS or _optimizers_seen >= _MAX_OPTIMIZERS_EVER:
        return None
    _optimizers_seen += 1
    weakref.finalize(optimizer, _optimizers.pop, id(optimizer))
    return _optimizers.setdefault(id(optimizer), _Steps())


def _sample(world: recorder.World, optimizer: Any, steps: _Steps) -> None:
    by_set: dict[_Set, list[_Replica]] = {}
    names: Counter[tuple[_Set, str]] = Counter()
    for key, replica in _replicas_of(optimizer):
        if len(key.peers) > 1 and replica.tensor.is_floating_point():
            names[key, replica.name] += 1
            if (count := names[key, replica.name]) > 1:  # blocks that were parallelized one by one
                replica = replica._replace(name=f"{replica.name} (number {count} of that name)")
            by_set.setdefault(key, []).append(replica)
    rates = [group.get("lr") for group in optimizer.param_groups]
    facts = {"rates": ", ".join(f"{rate:.4g}" for rate in rates[:_MAX_RATES] if type(rate) in (int, float))}
    if by_set and not steps.name:
        steps.name = observations.identify([each.name for some in by_set.values() for each in some])
    for index, (key, replicas) in enumerate(by_set.items()):
        chosen = [each for each in steps.schedule.share_of(replicas) if fingerprints.is_readable(each.tensor)]
        if chosen:
            _send(world, key, chosen, f"{steps.name}/{index}", steps.schedule.step, dict(facts))


def _send(
    world: recorder.World,
    key: _Set,
    replicas: "list[_Replica]",
    subject: str,
    step: int,
    facts: "dict[str, str]",
) -> None:
    torch, wrapping = sys.modules["torch"], key.wrapping
    facts.update(kind="DDP" if wrapping else "sharded", seed=str(torch.initial_seed()))
    sites = {"step": observations.caller(), "wrapper": wrapping.site if wrapping else ""}
    position = wrapping.position() if wrapping else 0
    if key.is_exact:
        facts["exact"] = "yes"
    described = [(each.name, each.doubt, torch.finfo(each.tensor.dtype).eps) for each in replicas]

    def receive(results: fingerprints.Results) -> None:
        prints = [
            {**observations.fingerprint(name, digest, window.double().tolist(), epsilon), "doubt": doubt}
            for (name, doubt, epsilon), (digest, window) in zip(described, results)  # noqa: B905
        ]
        fields = {"subject": subject, "step": step, "position": position, "sites": sites, "facts": facts}
        observations.note("replicas", world, key.peers, fingerprints=prints, **fields)

    fingerprints.take([each.tensor for each in replicas], receive)


def _replicas_of(optimizer: Any) -> "Iterator[tuple[_Set, _Replica]]":
    trained = {id(p): p for group in optimizer.param_groups for p in group["params"] if p.requires_grad}
    yield from _replicated_dtensors([each for each in trained.values() if hasattr(each, "_local_tensor")])
    trained = {key: each for key, each in trained.items() if not hasattr(each, "_local_tensor")}
    yield from _plain_norms(set(trained))
    for wrapper, wrapping in list(_wrappings.items()):
        ignored = wrapper.parameters_to_ignore if wrapping.is_ddp else ()
        is_compared = not wrapping.trains_locally and _averages(wrapper) and wrapping.group() is not None
        kept_by_fsdp = set(map(id, vars(wrapper).get("_ignored_params", ())))
        for name, parameter in wrapper.module.named_parameters():
            if trained.pop(id(parameter), None) is None or name in ignored or id(parameter) in kept_by_fsdp:
                continue
            if is_compared:
                doubt = _doubt(wrapper, wrapping, name, parameter) if wrapping.is_ddp else ""
                yield (
                    _Set(wrapping.peers, wrapping if wrapping.is_ddp else None, True),
                    _Replica(name, parameter, doubt),
                )


def _plain_norms(unseen: "set[int]") -> "Iterator[tuple[_Set, _Replica]]":
    """Tensor parallelism gives each rank a copy of the layers that its plan leaves out.

    Of those, only normalisation layers are sure not to have been split by hand.
    """
    for root, mesh in list(_parallelized.items()):
        if mesh is None or mesh.ndim > 1:
            continue
        key = _Set(tuple(mesh.mesh.tolist()), None, False)
        for path, module in root.named_modules():
            if type(module).__name__.endswith(("LayerNorm", "RMSNorm")) and "expert" not in path:
                for name, each in module.named_parameters(path, recurse=False):
                    if id(each) in unseen:
                        unseen.remove(id(each))
                        yield key, _Replica(name, each, "left-out")


def _averages(wrapper: Any) -> bool:
    state = vars(wrapper)
    if state.get("_use_python_reducer"):  # its forward passes are compiled, so `no_sync` is not seen
        return False
    hooks = [each[0] for each in state.get("_comm_hooks", ())] + [state.get("_comm_hook")]
    return all(getattr(each, "__name__", "").endswith(_AVERAGING_HOOKS) for each in hooks if each)


def _doubt(wrapper: Any, wrapping: _Wrapping, name: str, parameter: Any) -> str:
    if name not in wrapping.as_wrapped:
        return "added"
    if (as_wrapped := wrapping.as_wrapped[name]) is None:
        return "unfrozen"
    if as_wrapped[1:] != (parameter.dtype, parameter.device):
        return "converted"
    if as_wrapped[0] != id(parameter):
        return "replaced"
    return "" if wrapper._lazy_init_ran else "bypassed"


def _replicated_dtensors(parameters: "list[Any]") -> "Iterator[tuple[_Set, _Replica]]":
    sets: dict[Any, _Set] = {}
    names = _names_of_parameters() if parameters else {}
    for index, parameter in enumerate(parameters):
        mesh, placements = parameter.device_mesh, tuple(parameter.placements)
        if (key := (id(mesh), placements)) not in sets:
            sets[key] = _set_of(mesh, placements)
        name = names.get(id(parameter)) or f"parameter {index} of shape {list(parameter.shape)}"
        yield sets[key], _Replica(name, parameter._local_tensor, "")


def _set_of(mesh: Any, placements: "tuple[Any, ...]") -> _Set:
    copies, coordinate = [each.is_replicate() for each in placements], mesh.get_coordinate()
    if coordinate is None or not any(copies):
        return _Set((), None, False)
    along = tuple(slice(None) if is_copy else at for is_copy, at in zip(copies, coordinate))  # noqa: B905
    # In hybrid sharding the replicas average their gradients. In tensor parallelism each computes its own.
    is_hybrid = len(copies) > 1 and copies[0] and not any(copies[1:])
    return _Set(tuple(mesh.mesh[along].flatten().tolist()), None, is_hybrid)


def _names_of_parameters() -> "dict[int, str]":
    """The longest name of each parameter in any module that FSDP2 or tensor parallelism was applied to."""
    sharded = getattr(sys.modules.get("torch.distributed._composable_state"), "_module_state_mapping", ())
    names: dict[int, str] = {}
    for module in [*sharded, *_parallelized]:
        for name, parameter in module.named_parameters():
            names[id(parameter)] = max(name, names.get(id(parameter), ""), key=len)
    return names
