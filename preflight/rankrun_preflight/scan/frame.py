"""The state of one function as it is interpreted: its variables, its live lanes and its collectives."""

import ast
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, NamedTuple, TypeVar

from rankrun_preflight.scan.events import Event, Form, Gate, out_of_step, unpaired
from rankrun_preflight.scan.folding import truth
from rankrun_preflight.scan.summary import Effects, Summary
from rankrun_preflight.scan.things import Function, Module
from rankrun_preflight.scan.values import EVERYONE, NONE, UNKNOWN, Site, Value, Variation, blend, either

if TYPE_CHECKING:
    from rankrun_preflight.scan.program import Program

_T = TypeVar("_T")


class Jump(NamedTuple):
    """A return, continue, break, raise or exit, and the lanes that take it."""

    kind: str
    lanes: int
    site: Site
    gate: Gate | None = None
    is_a_check: bool = False


class _Arm(NamedTuple):
    entered: int
    left: int
    sure: bool
    gate: Gate | None
    variables: dict[str, Value]
    events: list[Event]


class Frame:
    """`lanes` are those that may be here, and `gate` is why that is not all of them.

    `absences` are jumps that only some lanes took, and `failures` the raises and exits among them.
    """

    def __init__(
        self,
        program: "Program",
        module: Module,
        function: Function | None,
        closure: tuple[dict[str, Value], ...],
    ) -> None:
        self.program, self.module, self.function, self.closure = program, module, function, closure
        self.variables: dict[str, Value] = {}
        self.lanes, self.sure = EVERYONE, True
        self.is_decided = False  # by the rank alone, in the innermost branch
        self.gate: Gate | None = None
        self.events: list[Event] = []
        self.jumps: list[Jump] = []
        self.absences: list[Jump] = []
        self.failures: list[Jump] = []
        self.returns: list[tuple[Value, int, Gate | None]] = []
        self.definitions: list[Function] = []
        self.globals: set[str] = set()
        self.effects = Effects()
        self.knows_its_setup = False  # it has asked whether it runs under DeepSpeed, FSDP or the like
        self.is_muted = False  # within a context in which ranks may take different numbers of steps
        self.has_own_world = False  # only some ranks have formed one
        self.is_deferred = False  # a generator, whose body may never run
        self._may_have_exited = False  # within a call; unlike `sure`, this outlasts the branch that it was in
        # Each arm of a branch has a copy of the variables. Inner functions see them as they are in the end.
        self.captured: dict[str, Value] = {}

    @property
    def scopes(self) -> tuple[dict[str, Value], ...]:
        """For a function that is defined here."""
        if self.function is None:
            return self.closure
        self.captured.update(self.variables)
        return (self.captured, *self.closure)

    @property
    def is_gated(self) -> bool:
        return self.gate is not None and not self.gate.soft

    @property
    def always_exits(self) -> bool:
        return not self.lanes and not self.returns and any(jump.kind == "exit" for jump in self.jumps)

    def result(self) -> Value:
        """What the function returns, once all of it has run."""
        returns = [*self.returns, *([(NONE, self.lanes, self.gate)] if self.lanes else [])]
        if not returns:
            return UNKNOWN
        result, lanes, gate = returns[0]
        for value, more, later_gate in returns[1:]:
            gate = gate or later_gate
            if gate and (lanes != more):
                result = blend(result, lanes, value, more, gate.why)
            else:
                result = either(result, value)
            lanes |= more
        # A placeholder or a generator returns nothing, which says nothing of what its callers get.
        return UNKNOWN if result == NONE else result

    def source_of(self, node: ast.stmt | ast.expr | ast.excepthandler) -> str:
        return "".join(self.module.lines[node.lineno - 1 : node.end_lineno])

    def lose_sight(self) -> None:
        """It calls code that the scan cannot see."""
        self.effects.is_blind = True
        self.program.doubts.blind_lanes |= self.lanes if self.gate else 0

    def site(self, node: ast.AST) -> Site:
        return Site(self.module.path, getattr(node, "lineno", 1))

    def emit(self, events: Iterable[Event], node: ast.AST, sure: bool = True) -> None:
        """Takes in a call's events, as its own lanes reach them."""
        if self.effects.has_left_world:
            return
        site, sure = self.site(node), sure and self.sure and not self._may_have_exited
        for event in events:
            if not (lanes := event.lanes & self.lanes) or (event.when and self.knows_its_setup):
                continue
            if not event.is_gated:
                trail = event.trail if event.trail[:1] == (site,) else (site, *event.trail)
                event = event._replace(trail=trail, gate=self.gate or event.gate)
            self.events.append(event._replace(lanes=lanes, sure=event.sure and sure))
            if self.gate and not (self.events[-1].sure or event.hunch):
                self.program.doubts.unsure_kinds.add(event.kind)
            if self.failures and not self.events[-1].gate and not (event.when or event.hunch):
                for failure in self.failures:
                    self.suspect(event._replace(lanes=lanes & ~failure.lanes, gate=failure.gate, sure=False))
                self.failures.clear()

    def take_in(self, summary: Summary, node: ast.AST, sure: bool) -> None:
        """All that a call does. It is `sure` if that function is certain to be the one called."""
        own, called = self.effects, summary.effects
        self.emit(summary.events, node, sure)
        if called.is_blind:
            self.lose_sight()
        own.uses_arguments |= called.uses_arguments
        own.has_left_world |= called.has_left_world and sure
        own.may_exit |= called.may_exit
        self._may_have_exited |= called.may_exit
        if summary.always_exits and sure:
            self.jump("exit", node)

    def suspect(self, event: Event) -> None:
        if not (self.is_muted or self.has_own_world):
            self.program.suspects.add(event)

    def jump(self, kind: str, node: ast.AST, is_a_check: bool = False) -> None:
        self.effects.may_exit |= kind == "exit"
        self.jumps.append(Jump(kind, self.lanes, self.site(node), self.gate, is_a_check))
        self.lanes = 0

    def fork(
        self,
        test: Value,
        node: ast.AST,
        then: Callable[[], _T],
        otherwise: Callable[[], _T],
        form: Form = "branch",
    ) -> tuple[_T | None, _T | None]:
        """Runs both arms on the lanes that may take them, and brings the lanes together again."""
        entry, gate, sure = self.lanes, self.gate, self.sure
        variables, events, first_jump = self.variables, self.events, len(self.jumps)
        holds, fails = (mask & entry for mask in truth(test))
        if not (holds and fails):
            # An arm is left out, which rests on the test and on which lanes have come here.
            if test.variation and not (test.variation.sure and (not self.gate or self.gate.why.sure)):
                self.program.doubts.has_guessed = True
            return (then(), None) if holds else (None, otherwise())
        why = test.variation if holds != entry or fails != entry else None
        arms, results = [], []
        for lanes, run in ((holds, then), (fails, otherwise)):
            is_decided = why is not None and not lanes & holds & fails
            self.lanes, self.variables, self.events = lanes, dict(variables), []
            self.sure = sure and is_decided and bool(why and why.sure)
            self.gate, self.is_decided = gate, is_decided
            if why and not self.is_gated:
                self.gate = Gate(form, self.site(node), why, why.sure and is_decided, soft=lanes == entry)
            had_left = self.effects.has_left_world
            results.append(run())
            self.effects.has_left_world &= had_left or bool(self.lanes and not why)
            arms.append(_Arm(lanes, self.lanes, self.sure, self.gate, self.variables, self.events))
        self.gate, self.variables, self.events, self.is_decided = gate, variables, events, False
        self._merge_variables(arms, why and why.through(self.site(node)))
        taken = self._merge_events(arms, entry) if why else [event for arm in arms for event in arm.events]
        events += taken
        if not (why and why.sure):
            self.program.doubts.unsure_kinds.update(event.kind for event in taken if not event.hunch)
        jumps = self.jumps[first_jump:]
        # A raise that all ranks share ends the job, and so makes nothing after it less sure.
        is_exact = why and why.sure and not holds & fails and all(arm.sure for arm in arms if arm.left)
        self.sure = sure and all(jump.kind == "raise" or is_exact for jump in jumps)
        self._merge_lanes(
            arms, entry, jumps, why and Gate("exit", self.site(node), why, why.sure and self.sure)
        )
        return results[0], results[1]

    def _merge_variables(self, arms: list[_Arm], why: Variation | None) -> None:
        one, other = arms
        if not (one.left and other.left):
            self.variables.update(one.variables if one.left else other.variables)
            return
        ones, merged = one.variables, self.variables
        merged.update(ones)
        for name, value in other.variables.items():
            if (first := ones.get(name, value)) is value:
                merged[name] = value
            else:
                merged[name] = (
                    blend(first, one.entered, value, other.entered, why) if why else either(first, value)
                )

    def _merge_events(self, arms: list[_Arm], entry: int) -> list[Event]:
        """Collectives that pair across the arms become one, which all the lanes issue."""
        events = [event for arm in arms for event in arm.events]
        if not all(arm.events for arm in arms) or unpaired(events, entry):
            return events
        if odd := out_of_step(events, entry):
            self.suspect(odd)
            self.program.doubts.note_leftovers(events)
        return [event._replace(lanes=entry, gate=self.gate) for event in arms[0].events]

    def _merge_lanes(self, arms: list[_Arm], entry: int, jumps: list[Jump], gate: Gate | None) -> None:
        alive = [arm for arm in arms if arm.left]
        if gate is None:
            # Lanes that one arm has lost stay lost.
            narrowest = min(alive, key=lambda arm: arm.left.bit_count(), default=None)
            self.lanes, self.gate = (narrowest.left, narrowest.gate) if narrowest else (0, self.gate)
            return
        self.lanes = entry if alive else 0
        # Ranks that have done their part in a collective may well exit, as others return.
        ends_badly = ("raise",) if any(arm.events and not arm.left for arm in arms) else ("raise", "exit")
        self.program.doubts.has_guessed |= any(jump.kind in ("raise", "exit") for jump in jumps)
        for failure in (jump for jump in jumps if jump.kind in ends_badly and jump.lanes != entry):
            # An error on one rank's own data is meant to end the job, and does.
            if gate.why.kind == "rank" and not failure.is_a_check and not self.is_gated:
                self.failures.append(failure._replace(gate=gate._replace(jump=failure.site, sure=False)))
        leaving, lost = [jump for jump in jumps if jump.kind not in ends_badly], 0
        for jump in leaving:
            lost |= jump.lanes
        if alive and lost and lost != entry:
            gate = gate._replace(jump=leaving[0].site)
            self.absences += [jump._replace(gate=gate) for jump in leaving]
            self.lanes, self.gate = entry & ~lost, self.gate if self.is_gated else gate
        elif len(alive) == 1 and lost and not self.is_gated:
            # All may leave, and some must, as in `if not is_main or not profiling: return`.
            self.lanes = alive[0].left
            self.gate = gate._replace(jump=leaving[0].site, soft=self.lanes == entry)
