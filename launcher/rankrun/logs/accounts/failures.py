"""Accounts of what befell a rank by itself: an exception, a signal, an exit, or the scheduler's hand."""

import os
import re
from collections.abc import Iterator, Sequence

from rankrun.logs.accounts.account import Account
from rankrun.logs.clues import Clue, of_kind, ranks_of
from rankrun.logs.roster import Roster
from rankrun.logs.wording import at, quote, was, who

# Linux's numbers, whatever this system's are.
_SIGNALS = {1: "SIGHUP", 2: "SIGINT", 4: "SIGILL", 6: "SIGABRT", 7: "SIGBUS", 8: "SIGFPE", 9: "SIGKILL"}
_SIGNALS |= {11: "SIGSEGV", 13: "SIGPIPE", 15: "SIGTERM"}
_SIGNAL_WORDS = {"Killed": 9, "Segmentation": 11, "Bus": 7, "Aborted": 6, "Illegal": 4, "Floating": 8}
_SIGNAL_WORDS |= {"Terminated": 15, "Force": 15, "Interrupt": 2, "Hangup": 1}
_STOP_SIGNALS = ("SIGTERM", "SIGINT", "SIGHUP")
_NATIVE = "this is a crash in native code; run with PYTHONFAULTHANDLER=1 to see the Python line."
_ON_SIGNAL = {
    "SIGKILL": "most often the host ran out of memory, which these logs do not prove: look in dmesg or "
    "sacct. If so, ask for more, or use fewer ranks or loader workers on each host.",
    "SIGBUS": "check that /dev/shm has room, and that no mapped file was cut short.",
}
_LOADER_KILLED = re.compile(r"DataLoader worker \(pid \d+\) is killed by signal: (Killed|Bus)")


def signal_of(clue: Clue) -> str:
    """Empty for an exit code."""
    word, code = clue.facts.get("signal", "").strip(), int(clue.facts.get("code", 0))
    if word.startswith("SIG"):
        return word
    number = int(clue.facts.get("number") or (word if word.isdecimal() else 0))
    number = number or _SIGNAL_WORDS.get(word.partition(" ")[0], 0) or max(-code, 0)
    if not number and code - 128 in _SIGNALS:  # as a shell reports it
        number = code - 128
    return _SIGNALS.get(number, f"signal {number}" if number else "")


def own_exits(clues: Sequence[Clue], roster: Roster) -> list[Clue]:
    """Without the ends that a launcher or the scheduler brought about."""
    stops = {clue.file: clue for clue in reversed(of_kind(clues, "cancelled", "stopped"))}
    return [
        clue
        for clue in of_kind(clues, "exit")
        if signal_of(clue) not in _STOP_SIGNALS
        and clue.facts.get("code") != "0"
        and clue.facts.get("pid") not in roster.stopped_pids
        and not (clue.file in stops and clue.follows(stops[clue.file]) and signal_of(clue) in ("SIGKILL", ""))
    ]


def exceptions(clues: Sequence[Clue]) -> Iterator[Account]:
    groups: dict[object, list[Clue]] = {}
    places: dict[str, object] = {}
    for clue in sorted(of_kind(clues, "raised"), key=lambda clue: not clue.locations):
        place = next(((os.path.basename(at.file), at.line) for at in clue.locations), None)
        # Mixed-up lines may have lost their frames.
        place_or_known = place or places.get(clue.exception)
        places.setdefault(clue.exception, place)
        groups.setdefault((clue.exception, place_or_known), []).append(clue)
    for group in groups.values():
        group.sort(key=lambda clue: (not clue.locations, clue.rank is None))
        first = group[0]
        where = at(first.locations)
        fix = f"start with the {first.exception}{where}."
        if loader := _LOADER_KILLED.search(first.text):
            fix = _ON_SIGNAL["SIGKILL" if loader[1] == "Killed" else "SIGBUS"]
        rows = [quote(first.more[0])] if first.text.rstrip().endswith(":") and first.more else []
        headline = f"{who(group)} raised {first.exception}{where}"
        yield Account("rank-raised", headline, group, fix, ranks_of(group), rows)


def local_errors(clues: Sequence[Clue]) -> Iterator[Account]:
    if faults := sorted(of_kind(clues, "device-error"), key=lambda clue: not clue.locations):
        fix = "run again with CUDA_LAUNCH_BLOCKING=1: the error surfaces later than the kernel that made it."
        if re.search("uncorrectable|Xid|peer GPU", faults[0].text):
            fix = "this points to the hardware: look for Xid in that host's dmesg, and leave the host out."
        headline = f"{who(faults)} met a GPU error{at(faults[0].locations)}"
        yield Account("device-error", headline, faults, fix, ranks_of(faults))
    if taken := [clue for clue in of_kind(clues, "port-in-use") if clue.weight != "hint"]:
        fix = "stop the job that holds the port, or choose another with --master-port."
        headline = f"{who(taken)} could not listen on the rendezvous port: it is in use"
        yield Account("port-in-use", headline, taken, fix, ranks_of(taken))


def exits(clues: Sequence[Clue]) -> Iterator[Account]:
    groups: dict[str, list[Clue]] = {}
    for clue in clues:
        groups.setdefault(signal_of(clue) or clue.facts.get("code", "?"), []).append(clue)
    for how, group in groups.items():
        group.sort(key=lambda clue: (not clue.locations, clue.rank is None))
        ranks = ranks_of(group)
        if signal_of(group[0]):
            headline = f"{who(group)} {was(ranks)} killed by {how}{at(group[0].locations)}"
            yield Account("rank-killed", headline, group, _ON_SIGNAL.get(how, _NATIVE), ranks)
        else:
            fix = "these logs give no reason that is recognised; see that process's own output."
            yield Account("rank-exited", f"{who(group)} exited with code {how}", group, fix, ranks)


def cancellations(clues: Sequence[Clue]) -> Iterator[Account]:
    """Only those that come with a reason."""
    for clue in of_kind(clues, "cancelled"):
        why = clue.facts.get("why", "TIME LIMIT" * ("limit" in clue.facts)).lower()
        if why in ("time limit", "preemption", "node failure", "job requeue"):
            fix = "start it again from its last checkpoint."
            if why == "time limit":
                fix = "ask for more time, or resume from a checkpoint. If its output had stopped, it hung."
            yield Account("job-stopped", f"the scheduler ended the job: {why}", [clue], fix)
            return


def stops(clues: Sequence[Clue]) -> Iterator[Account]:
    ended = [clue for clue in of_kind(clues, "exit") if signal_of(clue) in _STOP_SIGNALS]
    if stopped := [*of_kind(clues, "cancelled", "stopped"), *ended]:
        how = signal_of(stopped[0]) or "SIGINT" * (stopped[0].exception == "KeyboardInterrupt")
        fix = "see who sent it: a user, the scheduler, or a launcher that saw another host fail."
        if how == "SIGHUP":
            fix = "its terminal closed. Start it under tmux, setsid or a scheduler; torchrun overrides nohup."
        headline = f"the job was stopped from outside{f' by {how}' * bool(how)}, and no rank failed before"
        yield Account("job-stopped", headline, stopped, fix)
