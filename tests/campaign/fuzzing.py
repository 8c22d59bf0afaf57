"""Damages sound input at random. A parser must read it or give its own error, and be quick about it."""

import contextlib
import random
import tempfile
import time

from harness import log_samples as logs
from rankrun.core.rank_state import Raised, RankState
from rankrun.core.report import Ending, Report
from rankrun.logs import LogError, explain_logs
from rankrun.platforms import framing
from rankrun.platforms.hostlist import parse_hosts, read_hostfile
from rankrun.protocol import connection, messages
from rankrun_preflight.findings import CheckResult, Finding, Location
from rankrun_preflight.ranksets import parse_ranks

_SLOW_SECONDS = 2
_SPLINTERS = [
    *(bytes([each]) for each in b'[]{}(),:-=#@" \t\r\n\0\\\x1b\xff'),
    *(
        b"-1",
        b"0",
        b"1e999",
        b"NaN",
        b"null",
        b"true",
        b"[]",
        b"{}",
        b'""',
        b"1048575",
        b"9" * 20,
        b"9" * 5000,
    ),
    *(b"\xef\xbb\xbf", b"\\ud800", "\N{ARABIC-INDIC DIGIT THREE}\N{SUPERSCRIPT TWO}".encode()),
]
_FINDING = Finding("rank-raised", "error", "why", "how", (2,), ("gpu-01",), (Location("train.py", 3),))
_MESSAGES = [
    messages.AuthRequest(messages.PROTOCOL, "job", "nonce", "proof"),
    messages.Interrupt(15),
    messages.RankUpdate(RankState(3, "gpu-01", raised=Raised("ValueError", "why"), last_words="words")),
    messages.Verdict(Report(Ending.refused([_FINDING]), (CheckResult.of("scan", [_FINDING]),))),
]
_LOGS = [
    logs.steps() + logs.traceback("ValueError: why", 2) + logs.echoes(0, 1) + logs.torchrun_end(2, 1),
    logs.watchdog(0, 1) + logs.dump_signal(2, enqueued=807, completed=807),
    logs.prefixed("3: ", logs.traceback(logs.CUDA_OOM)) + logs.torchrun_end(3, -9),
    logs.barrier("sync", 1, 3, 0, [1, 2]) + logs.JAX_FATAL + logs.echoes(0, last=logs.GLOO_TIMEOUT),
]


def _from_a_file(read):
    def read_bytes(data):
        with tempfile.NamedTemporaryFile(suffix=".log") as file:
            file.write(data)
            file.flush()
            return read(file.name)

    return read_bytes


def _as_an_argument(parse):
    return lambda data: parse(data.decode(errors="surrogateescape"))


# What reads it, its own error, and sound samples.
PARSERS = {
    "control messages": (
        connection.parse,
        connection.ControlConnectionError,
        [connection.encode(each)[4:] for each in _MESSAGES],
    ),
    "a carrier's frames": (
        lambda data: list(framing.Reader().feed(data)),
        (),
        [b"".join([b"Welcome\n", *framing.message_frames(3, "say", text="x" * 900)])],
    ),
    "host lists": (_as_an_argument(parse_hosts), ValueError, [b"gpu[01-04,7]-ib[0-1]:8,me@10.0.0.2, tpu"]),
    "host files": (_from_a_file(read_hostfile), ValueError, [b"gpu[01-04] slots=8 # all\r\ngpu05:4\na\na\n"]),
    "rank sets": (_as_an_argument(parse_ranks), ValueError, [b"0-3,7, 16 - 31"]),
    "logs": (
        _from_a_file(lambda path: [finding.render() for finding in explain_logs([path])]),
        LogError,
        [each.encode() for each in _LOGS],
    ),
}


def damaged(sample, chance):
    data = bytearray(sample)
    for _ in range(chance.randint(1, 6)):
        start = chance.randrange(len(data) + 1)
        numbers = [at for at, byte in enumerate(data) if chr(byte).isdigit()]
        if numbers and chance.random() < 0.4:
            start = chance.choice(numbers)
        end = start + int(chance.expovariate(0.3))
        piece = data[(elsewhere := chance.randrange(len(data) + 1)) : elsewhere + chance.randrange(200)]
        data[start:end] = chance.choice(
            [b"", chance.choice(_SPLINTERS), chance.choice(_SPLINTERS), piece, data[start:end] * 500]
        )
    return bytes(data)


def failure(parser, seed):
    """Empty if the parser coped."""
    read, own_error, samples = PARSERS[parser]
    chance = random.Random(seed)
    data, began = damaged(chance.choice(samples), chance), time.process_time()
    try:
        with contextlib.suppress(own_error):
            read(data)
    except Exception as error:
        return f"{parser}, seed {seed}: {error!r:.200}"
    is_slow = time.process_time() - began > _SLOW_SECONDS
    return f"{parser}, seed {seed}: it took over {_SLOW_SECONDS} s" * is_slow
