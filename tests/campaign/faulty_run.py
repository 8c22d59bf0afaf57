"""Runs one job on three namespace hosts, injects one fault, and checks how the job ended."""

import json
import re
import signal
import subprocess
import time
from collections import Counter

from campaign.faults import HOSTS, PHASES, RANKS_PER_HOST
from harness import eventually
from harness.launching import RANKRUN

PLAIN = """
    touch(f"trains{rank}")
    while not os.path.exists("go"):
        print("step")
        time.sleep(0.05)
    time.sleep(0.1 * rank)
"""
TORCH = """
    import torch, torch.distributed as dist
    dist.init_process_group("gloo")
    over = torch.zeros(1)
    while not over:
        over += os.path.exists("go")
        dist.all_reduce(over)
        touch(f"trains{rank}")
        print("step")
        time.sleep(0.05)
    dist.destroy_process_group()
"""
# About how long each phase lasts on two busy cores, without torch and with it.
_SECONDS = dict(zip(PHASES, [(1, 1), (1, 6), (0.3, 1), (1, 1), (0.6, 0.6)], strict=True))
_OPTIONS = f"--nproc-per-node {RANKS_PER_HOST} --join-timeout 12 --hang-timeout 8 --shutdown-timeout 3"
_HOST_TIMEOUT, _BRIEF_SECONDS, _HUNG_SECONDS, _ORPHAN_SECONDS = 6, 1, 60, 15
_LAUNCHER = re.compile(rf"{re.escape(RANKRUN[0])} .*(-m rankrun|remote_node)")
_SMALL_DISK = "/run/disk"


class FaultyRun:
    def __init__(self, fault, lab, hosts):
        self._fault, self._lab, self._hosts = fault, lab, hosts
        self._launches = {}
        self._stopped = None
        self.is_injected = False

    def run(self):
        """Returns what went wrong, by kind."""
        fault, lab = self._fault, self._lab
        lab.script(TORCH if fault.uses_torch else PLAIN)
        for number in range(HOSTS + 1):
            self._shell(number, f"mkdir {_SMALL_DISK}; mount -t tmpfs -o size=4m tmpfs {_SMALL_DISK}")
        for phase, begin in zip(PHASES, self._beginnings(), strict=True):
            begin()
            if phase == fault.phase:
                time.sleep(fault.moment * _SECONDS[phase][fault.uses_torch])
                self._inject()
        if self._stopped:
            if hung := self._do_without_the_stopped():
                return {"hung launcher": hung}
            self._resume(self._stopped)
        if hung := self._outlast(self._launches.values(), _HUNG_SECONDS):
            return {"hung launcher": hung}
        wrong = {"orphan": orphans} if (orphans := self._orphans()) else {}
        for number, launch in self._launches.items():
            if not (launch.code in (-9, 137) and number == fault.host and fault.action == "kill"):
                wrong |= self._judge(number, launch)
        return wrong

    @property
    def outcome(self):
        codes = Counter(launch.process.poll() for launch in self._launches.values())
        return max(codes, key=lambda code: (codes[code], code in (70, 75)))

    def __repr__(self):
        return "\n".join(
            f"host {n}: {one.process.poll()}\n{one.err[-3000:]}" for n, one in self._launches.items()
        )

    def _beginnings(self):
        """Returns a function that starts each phase.

        Without ssh, one host joins late, to prolong the first.
        """
        first, last = ([0], []) if self._fault.through_ssh else ([1, 2], [3])
        if self._fault.host == HOSTS and last:
            first, last = [1, 3], [2]
        return (
            lambda: [self._start(number) for number in first],
            lambda: [self._start(number) for number in last] or time.sleep(_SECONDS["rendezvous"][0]),
            lambda: self._until(lambda: any("starting" in one.err for one in self._launches.values())),
            lambda: self._until(lambda: len([*self._lab.folder.glob("trains*")]) == HOSTS * RANKS_PER_HOST),
            lambda: self._lab.write("go", ""),
        )

    def _start(self, number):
        names = self._hosts.names
        rendezvous = f"--nnodes {HOSTS} --master-addr {names[1]} --node-rank {number - 1}"
        place = rendezvous if number else f"--hosts {','.join(names[1:])}"
        words = f"{place} {_OPTIONS} --tee 3 --log-dir {_SMALL_DISK}/logs job.py"
        variables = (f"RANKRUN_HOST_TIMEOUT={_HOST_TIMEOUT}", f"RANKRUN_STATE_DIR={self._state(number)}")
        self._launches[number] = self._hosts.start(
            self._lab, number, words, f"TMPDIR={_SMALL_DISK}", *variables
        )

    def _state(self, number):
        return _SMALL_DISK if self._fault.target == "disk" else self._lab.folder / f"state{number}"

    def _until(self, condition):
        """Waits for a phase to begin, which may never happen after a fault."""
        deadline = time.monotonic() + _SECONDS["preflight"][self._fault.uses_torch]
        if self._fault.is_harmless or not self.is_injected:
            deadline += _HUNG_SECONDS
        eventually(lambda: condition() or self._is_over() or time.monotonic() > deadline)

    def _is_over(self):
        return all(launch.process.poll() is not None for launch in self._launches.values())

    def _inject(self):
        fault, hosts = self._fault, self._hosts
        if fault.action == "fill":
            for number in (0, fault.host):
                self._shell(number, "mount -o remount,size=16m /dev/shm")
                self._shell(number, f"cat /dev/zero >{_SMALL_DISK}/filler; cat /dev/zero >/dev/shm/filler")
        elif fault.action in ("cut", "blip"):
            hosts.cut(fault.host)
            if fault.action == "blip":
                time.sleep(_BRIEF_SECONDS)
                hosts.mend(fault.host)
        else:
            eventually(lambda: self._victim() or fault.phase == "ending" or self._is_over())
            signum = signal.SIGKILL if fault.action == "kill" else signal.SIGSTOP
            if not ((pid := self._victim()) and self._signal(pid, signum)):
                return
            if fault.action == "pause":
                time.sleep(2 * _BRIEF_SECONDS)
                self._resume(pid)
            elif fault.action == "stop":
                self._stopped = pid
        self.is_injected = True

    def _victim(self):
        """Returns the pid to signal. A rank is known by its error file, which the probe's processes lack."""
        fault = self._fault
        if fault.target == "rank":
            mark = f"^TORCHELASTIC_ERROR_FILE=.*/{fault.local_rank}/error.json"
            found = self._shell(fault.host, f"cd /proc; grep -lz '{mark}' [0-9]*/environ").stdout.split()
            return min((int(path.partition("/")[0]) for path in found), default=None)
        commands = self._hosts.commands(fault.host).items()
        return min((pid for pid, words in commands if _LAUNCHER.match(words)), default=None)

    def _signal(self, pid, signum):
        return self._shell(self._fault.host, f"kill -{int(signum)} {pid}").returncode == 0

    def _resume(self, pid):
        self._signal(pid, signal.SIGCONT)
        for launch in self._launches.values():  # nsenter stops when its child does
            launch.signal(signal.SIGCONT)

    def _shell(self, number, command):
        return subprocess.run(self._hosts.on(number, "sh", "-c", command), capture_output=True, text=True)

    def _do_without_the_stopped(self):
        """Waits for the other launchers.

        A stopped rank that nobody waits for is only named, as it may resume.
        """
        fault, launches = self._fault, self._launches
        if fault.target != "rank":
            return self._outlast(
                [launches[number] for number in launches if number != fault.host], _HUNG_SECONDS
            )
        hung = self._outlast(launches.values(), _HUNG_SECONDS / 3)
        named = re.compile(rf"rank {min(fault.ranks)} \S+ is stopped")
        return "" if any(named.search(launch.err) for launch in launches.values()) else hung

    def _outlast(self, launches, seconds):
        deadline = time.monotonic() + seconds
        while running := [launch for launch in launches if launch.process.poll() is None]:
            if time.monotonic() > deadline:
                return f"{len(running)} still ran after {seconds:.0f} s"
            time.sleep(0.1)
        return ""

    def _orphans(self):
        deadline = time.monotonic() + _ORPHAN_SECONDS
        while (left := self._hosts.leftovers()) and time.monotonic() < deadline:
            time.sleep(0.2)
        return "; ".join(left)

    def _judge(self, number, launch):
        fault = self._fault
        try:
            report = launch.report
            assert report["exit_code"] == launch.code, f"it exited with {launch.code}"
            assert not re.search("launcher/rankrun/(?!inrank)", launch.err), (
                "it printed a traceback of its own"
            )
            if fault.target != "disk" and report.get("run"):
                explain = (f"RANKRUN_STATE_DIR={self._state(number)}", *RANKRUN, "explain", "--json")
                said = subprocess.run(
                    self._hosts.on(number, *explain), capture_output=True, text=True, cwd=self._lab.folder
                )
                assert not said.stdout or json.loads(said.stdout)["outcome"] == report["outcome"], said
        except (AssertionError, ValueError, KeyError) as error:
            return {"unreadable report": f"on host {number}: {str(error)[:200]}"}
        if report["outcome"] == "ok":
            return {}
        cause = launch.cause
        said = f"on host {number}: {cause['code']} of {cause['hosts']} {cause['ranks']}"
        if fault.is_harmless or not self.is_injected:
            return {"needless ending": said}
        # A host that was suspended or cut off cannot always tell that it was the one that left.
        is_the_victim = number == fault.host and fault.target != "rank"
        is_right = (
            set(cause["hosts"]) <= {self._hosts.names[fault.host]} and set(cause["ranks"]) <= fault.ranks
        )
        # Manually started launchers do not know the name of a host that never joined.
        is_right &= bool(cause["hosts"] or cause["ranks"]) or cause["code"] == "host-missing"
        return {} if is_right or is_the_victim else {"wrong blame": said}
