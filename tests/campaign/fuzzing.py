"""Damages valid input at random. A parser must read it or raise its own error, and do so quickly."""

import contextlib
import random
import tempfile
import time

from harness import log_samples as logs
from rankrun.core.rank_state import RaisedException, RankState
from rankrun.core.report import JobResult, Report
from rankrun.logs import LogError, explain_logs
from rankrun.platforms import framing
from rankrun.platforms.hostlist import parse_hosts, read_hostfile
from rankrun.protocol import connection, messages
from rankrun_preflight.findings import CheckResult, Finding, Location
from rankrun_preflight.ranksets import parse_ranks

_SLOW_SECONDS = 2
_FRAGMENTS = [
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
    messages.RankUpdate(
        RankState(3, "gpu-01", raised=RaisedException("ValueError", "why"), stderr_tail="words")
    ),
    messages.Verdict(Report(JobResult.refused([_FINDING]), (CheckResult.of("scan", [_FINDING]),))),
]
_LOGS = [
    logs.steps() + logs.traceback("ValueError: why", 2) + logs.lost_peer(0, 1) + logs.torchrun_end(2, 1),
    logs.watchdog(0, 1) + logs.dump_signal(2, enqueued=807, completed=807),
    logs.prefixed("3: ", logs.traceback(logs.CUDA_OOM)) + logs.torchrun_end(3, -9),
    logs.barrier("sync", 1, 3, 0, [1, 2]) + logs.JAX_FATAL + logs.lost_peer(0, last=logs.GLOO_TIMEOUT),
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


# For each kind of input: its parser, the parser's own error, and valid samples.
PARSERS = {
    "control messages": (
        connection.parse,
        connection.ControlConnectionError,
        [connection.encode(each)[4:] for each in _MESSAGES],
    ),
    "a transport's frames": (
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


def damaged(sample, rng):
    data = bytearray(sample)
    for _ in range(rng.randint(1, 6)):
        start = rng.randrange(len(data) + 1)
        numbers = [at for at, byte in enumerate(data) if chr(byte).isdigit()]
        if numbers and rng.random() < 0.4:
            start = rng.choice(numbers)
        end = start + int(rng.expovariate(0.3))
        piece = data[(elsewhere := rng.randrange(len(data) + 1)) : elsewhere + rng.randrange(200)]
        data[start:end] = rng.choice(
            [b"", rng.choice(_FRAGMENTS), rng.choice(_FRAGMENTS), piece, data[start:end] * 500]
        )
    return bytes(data)


def failure(parser, seed):
    """Describes how a parser failed on one seed, or returns "" if it coped."""
    read, own_error, samples = PARSERS[parser]
    rng = random.Random(seed)
    data, began = damaged(rng.choice(samples), rng), time.process_time()
    try:
        with contextlib.suppress(own_error):
            read(data)
    except Exception as error:  # noqa: BLE001 (any other exception is what the fuzzing looks for)
        return f"{parser}, seed {seed}: {error!r:.200}"
    is_slow = time.process_time() - began > _SLOW_SECONDS
    return f"{parser}, seed {seed}: it took over {_SLOW_SECONDS} s" if is_slow else ""
