"""How a rank of the benchmark chooses the size of its messages."""

import pytest

from rankrun.ranks.benchmark.worker_main import time_all_reduce

MIB = 1 << 20


class Link:
    """A group whose first all-reduce of each size takes a second longer, as when it compiles."""

    def __init__(self, bytes_per_second):
        self._rate, self.spent = bytes_per_second, 0

    def allocate(self, size):
        self._size, self._delay = size, 1

    def all_reduce(self):
        self.spent += self._size / self._rate

    def largest(self, _):
        delay, self._delay = self._delay, 0
        return self._size / self._rate + delay


@pytest.mark.parametrize(("rate", "size"), [(400e9, 1024 * MIB), (1e9, 64 * MIB), (2e6, MIB)])
def test_messages_grow_only_while_the_link_is_quick(rate, size):
    link = Link(rate)
    assert time_all_reduce(link, 1024 * MIB) == (size, size / rate)
    assert link.spent < 2
