"""Output to a real pseudo-terminal."""

import os
import select

import pytest

from harness import eventually
from harness.launching import RANKRUN


class Terminal:
    def __init__(self):
        self._ours, self._theirs = os.openpty()
        self.seen = ""

    def start(self, lab, words):
        own_it = ("sh", "-c", 'exec "$@" <>"$0" >&0 2>&0', os.ttyname(self._theirs), *RANKRUN)
        return lab.start(words, command=own_it)

    def shows(self, text):
        def read():
            while select.select([self._ours], [], [], 0)[0]:
                self.seen += os.read(self._ours, 65536).decode()
            return text in self.seen

        eventually(read, lambda: self.seen)

    def type(self, text):
        os.write(self._ours, text.encode())

    def lines(self):
        """As they stand on the screen, for text that each redraw covers fully."""
        return [
            line.rstrip("\r").rpartition("\r")[2].removeprefix("\x1b[K") for line in self.seen.split("\n")
        ]

    def close(self):
        os.close(self._ours)
        os.close(self._theirs)


@pytest.fixture
def terminal():
    terminal = Terminal()
    yield terminal
    terminal.close()


def test_breakpoint(lab, terminal):
    lab.script("answer = 6 * 7\nif rank == 0: breakpoint()\npass")
    job = terminal.start(lab, "--nproc 2 job.py")
    terminal.shows("(Pdb) ")
    terminal.type("p answer\n")
    terminal.shows("42")
    terminal.type("c\n")
    job.ends()


def test_ranks_see_a_terminal_and_control_c_stops_them(lab, terminal):
    lab.script("print('tty', sys.stdout.isatty(), sys.stderr.isatty()); idle()")
    job = terminal.start(lab, "job.py")
    terminal.shows("tty True True")
    terminal.type("\x03")
    job.ends(130)


def test_a_line_from_another_rank_does_not_garble_a_bar(lab, terminal):
    lab.script("""
        if rank == 0:
            print("\\rbar 10%", end=""); wait_for("second"); print("\\rbar 99%")
        else:
            wait_for("first"); print("a whole line")
    """)
    job = terminal.start(lab, "--nproc 2 job.py")
    for text, then in (("bar 10%", "first"), ("a whole line", "second")):
        terminal.shows(text)
        lab.write(then, "")
    terminal.shows("bar 99%\r\n")
    job.ends()
    assert terminal.lines()[1:3] == ["a whole line", "bar 99%"]
