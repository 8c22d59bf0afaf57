"""The table of log messages that are recognised, and the matching of one line against it.

The first pattern that matches a line decides what kind of event the line is. Lines are short by the time they
get here and the repeats are bounded, so no pattern can run for long.
"""

import re
from typing import NamedTuple

from rankrun.logs.events import (
    Event,
    Source,
    Weight,
    with_rank_in,
)


class LogPattern(NamedTuple):
    """One kind of message. The named groups of `regex` become the facts of the event.

    For speed, the regex is tried only on a line that contains one of the `words`, which are in lower case.
    """

    kind: str
    weight: Weight
    words: tuple[str, ...]
    regex: re.Pattern[str]


def log_pattern(kind: str, weight: Weight, words: str, *patterns: str) -> LogPattern:
    """Builds a pattern from keywords that are separated by "|", and alternative regexes."""
    return LogPattern(kind, weight, tuple(words.split("|")), re.compile("|".join(patterns)))


_SIZE = r"\d[\d.]{0,20} ?(?:[KMGT]i?B?|bytes|B)"

_OUT_OF_MEMORY = (
    log_pattern(
        "neuron-oom",
        "logged",
        "hbm usage|hbm limit",
        r"(?i:peak HBM usage) (?:of )?\(?(?P<needs>\d[\d.]{0,20} ?\w{0,3})\)? exceeds (?:HBM limit of )?"
        rf"(?P<has>{_SIZE})?",
        r"Size of total input and output tensors exceeds HBM limit",
    ),
    log_pattern(
        "neuron-oom",
        "logged",
        "failed to alloc|allocation failure|nrt_resource|tmpbuf",
        rf"Failed to allocate (?P<asked>{_SIZE}) (?:\(.{{0,80}}\) on ND|on DEVICE)",
        r"Failed to alloc(?:ate)? DEVICE memory",
        r"(?:nrt_\w{1,40}|model|[Nn]euron\w{0,9}).{0,60}status=4\b.{0,20}Allocation Failure",
        r"(?:ERROR|Error|[Ff]ail).{0,200}\bNRT_RESOURCE\b",
        r"TMPBUF pages requested exceeded",
    ),
    log_pattern(
        "neuron-oom",
        "logged",
        "allocbuffer|neuron",
        r"RESOURCE_EXHAUSTED: (?:AllocBuffer|.{0,80}[Nn]euron)",
        r"(?i:neuron\w{0,9} (?:device |ran |is )?out of memory)",
    ),
    log_pattern(
        "tpu-oom",
        "logged",
        "memory space|attempting to|hbm",
        rf"Ran out of memory in memory space (?P<space>\w{{1,9}})(?:\. Used (?P<needs>{_SIZE}) of "
        rf"(?P<has>{_SIZE}))?",
        rf"Attempting to (?:allocate|reserve) (?P<asked>{_SIZE})\.? .{{0,60}}That was not possible\."
        rf"(?: There are (?P<free>{_SIZE}) free)?",
    ),
    log_pattern(
        "tpu-oom",
        "logged",
        "hbm",
        r"RESOURCE_EXHAUSTED.{0,300}(?:(?:exceeds?|Exceeded|out of memory).{0,60}(?i:hbm)|HbmOom"
        r"|would exceed memory)",
    ),
    log_pattern(
        "gpu-oom",
        "logged",
        "out of memory",
        r"(?:CUDA|HIP|XPU) out of memory\. Tried to allocate (?P<asked>"
        r"(?:more than )?\d[\d.]{0,20} ?\w{1,5})"
        rf"(?:.{{0,40}}?(?P<has>(?<![\d.]){_SIZE})(?: total capacity;.{{0,60}}?| of which )(?P<free>"
        rf"(?<![\d.]){_SIZE}) (?:is )?free)?",
        r"(?:CUDA|HIP) (?:runtime )?error:? (?:\(2\) : )?out of memory",
        r"(?i:cuda) failure (?:2 )?'out of memory'",
    ),
    log_pattern(
        "xla-oom",
        "logged",
        "resource_exhausted|resource exhausted|resourceexhausted",
        r"(?:RESOURCE_EXHAUSTED|Resource exhausted): .{0,120}?(?:Out of memory|[Ff]ailed to allocate)"
        rf"(?:.{{0,40}}?(?P<asked>(?<![\d.]){_SIZE}))?",
        r"OOM when allocating tensor",
    ),
    log_pattern(
        "gpu-oom",
        "hint",
        "out of memory|out_of_memory|alloc_failed|outofmemoryerror|failed to cuda",
        r"(?<!['\"])(?:CUDA|HIP) out of memory",
        r"CUDA_ERROR_OUT_OF_MEMORY",
        r"CU(?:BLAS|DNN)_STATUS_ALLOC_FAILED",
        r"\btorch\.(?:cuda\.)?OutOfMemoryError: ",
        r"Allocator \(GPU_\w{1,20}\) ran out of memory",
        r"Failed to CUDA c?m?alloc",
    ),
    log_pattern(
        "host-oom",
        "fatal",
        "oom|out of memory|out_of_memory|memory limit|low on memory",
        r"(?:slurmstepd-(?P<node>[\w.-]{1,80}): error: )?"
        r"Detected [1-9]\d{0,5} oom[-_]kill events?",
        r"error: (?P<host>[\w.-]{1,80}): tasks? (?P<tasks>[\d,-]{1,200}): Out Of Memory",
        r"[Oo]ut of memory: Kill(?:ed)? process \d",
        r"(?:[Rr]eason\W{1,12}|\d/\d {1,12})OOMKilled",
        r"[Ee]xceeded (?:job|step) memory limit",
        r"killed due to the node running low on memory",
    ),
    log_pattern(
        "host-oom",
        "hint",
        "allocate memory|memoryerror|bad_alloc",
        r"DefaultCPUAllocator: can't allocate memory",
        r"\[Errno 12\] Cannot allocate memory",
        r"^(?:numpy[\w.]{0,40}_Array)?MemoryError\b",
        r"std::bad_alloc",
    ),
)


_WORK = (
    r"WorkNCCL\((?:SeqNum=(?P<seq>\d{1,18}), ?)?OpType=(?P<op>\w{1,60})"
    r"(?:, ?NumelIn=(?P<numel>\d{1,20}), ?NumelOut=(?P<out>\d{1,20}))?(?:.{0,200}?Timeout\(ms\)="
    r"(?P<ms>\d{1,12}))?"
)


# Errors that no script can cause. An illegal address or a device-side assert is not among them.
_HARDWARE_FAULT = log_pattern(
    "device-error",
    "logged",
    "correctable|xid|peer gpu|off the bus|nrt_exec_hw_err",
    r"(?:CUDA|HIP) error: (?:uncorrectable|Invalid access of peer GPU)",
    r"uncorrectable (?:ECC error encountered|NVLink error detected)",
    r"\b(?:CUDA_ERROR_(?:ECC|NVLINK)_UNCORRECTABLE|cudaError(?:ECC|Nvlink)Uncorrectable|hipErrorECCNotCorrectable)",
    r"NVRM: Xid \([^)]{1,40}\): (?:48|74|79|95|119)\b",
    r"GPU has fallen off the bus",
    r"\bNRT_EXEC_HW_ERR_(?:HBM|NC)_UE\b",
)


# NCCL, torch's watchdog for it, and the GPU's own errors.
_NCCL = (
    log_pattern(
        "nccl-timeout",
        "fatal",
        "worknccl|collective operation timeout",
        rf"(?:Watchdog c|C)aught collective operation timeout(?:: {_WORK})?",
    ),
    log_pattern("nccl-timeout", "fatal", "worknccl", rf"{_WORK}.{{0,60}}timed out in blocking wait"),
    log_pattern(
        "nccl-status",
        "logged",
        "last enqueued",
        r"(?:Timeout at NCCL work|(?:Exception|failure).{0,40} detected by watchdog at work|Received a "
        r"(?:global )?(?:dump|timeout)).{0,300}?"
        r"[Ll]ast enqueued (?:NCCL )?work: (?P<enqueued>-?\d{1,20}),"
        r"(?: last started[^,]{1,40},)? last completed (?:NCCL )?work: (?P<completed>-?\d{1,20})",
    ),
    log_pattern(
        "nccl-desync",
        "logged",
        "didn't join",
        r"\[(?P<ranks>\d[\d, ]{0,900})\] finished collective #\d{1,18}, but didn't join",
    ),
    log_pattern(
        "nccl-stuck",
        "fatal",
        "watchdog|heartbeat monitor",
        r"ProcessGroupNCCL's watchdog got stuck for",
        r"Heartbeat monitor timed out",
    ),
    log_pattern(
        "mismatch",
        "fatal",
        "mismatch|op.preamble|inconsistent|truncated",
        r"Detected mismatch between collectives on ranks",
        r"op\.preamble\.length <= op\.nbytes",
        r"DDP expects same model across all ranks, but Rank \d",
        r"Message truncated : received \d",
    ),
    _HARDWARE_FAULT,
    log_pattern(
        "device-error",
        "logged",
        "cuda error|hip error",
        r"(?:CUDA|HIP) error: (?:an illegal|device-side assert|unspecified launch|misaligned"
        r"|the launch timed|unknown error|Invalid access of peer)",
    ),
    log_pattern(
        "nccl-error",
        "logged",
        "nccl",
        r"NCCL [Ee]rror.{0,200}?(?:unhandled (?:system|cuda) error|internal error|invalid (?:usage"
        r"|argument))",
        r"NCCL operation .{0,300}failed: (?:unhandled (?:system|cuda) error|internal error|invalid usage)",
        r"nccl(?:System|Internal|UnhandledCuda)Error: ",
        r"ncclInvalid(?:Usage|Argument): ",
    ),
    log_pattern(
        "nccl-warning",
        "hint",
        "nccl warn",
        r"NCCL WARN (?:NET/\w{1,9} ?: .{0,200}(?:Got (?:completion|async)|completed with error)|Duplicate GPU"
        r"|Error.{0,40}shared memory"
        r"|Bootstrap : no socket|Call to ibv_reg|socket\w{1,30}: (?:[Cc]onnect|exceeded))",
    ),
)


# XLA, JAX's coordination service, and Neuron's collectives.
_XLA_AND_NEURON = (
    log_pattern(
        "xla-unstuck", "hint", "unstuck", r"[Tt]hread is unstuck(?: waiting for `(?P<name>[^`]{0,400})`)?"
    ),
    log_pattern(
        "xla-stuck",
        "logged",
        "may be stuck",
        r"This thread has been waiting for (?:`?(?P<name>[^`]{0,600}?)`? for )?(?P<seconds>\d{1,6}) ?"
        r"(?:seconds|s) and may be stuck",
    ),
    log_pattern(
        "xla-stuck",
        "fatal",
        "termination timeout",
        r"Termination timeout (?:for `?(?P<name>[^`]{0,600}?)`? )?of (?P<seconds>\d{1,6}) ?(?:seconds"
        r"|s) exceeded",
    ),
    log_pattern(
        "jax-barrier",
        "fatal",
        "barrier timed out",
        r"Barrier timed out\. (?:Barrier_id|Id): (?P<name>(?:\[op=\d+\] )?\S{1,200})",
    ),
    log_pattern(
        "jax-heartbeat",
        "fatal",
        "heartbeat",
        r"(?:The following tasks are )?unhealthy \(stopped sending heartbeats\)",
        r"Task (?:/job:\S{1,60}/task:)?(?P<task>\d{1,6}) heartbeat timeout",
    ),
    log_pattern(
        "jax-start",
        "fatal",
        "registration failed|jax controller|registertask|incarnation|connect() timed",
        r"cluster registration failed",
        r"Failed to connect to distributed JAX controller",
        r"CoordinationService/RegisterTask",
        r"(?:task:|\b)(?P<twice>\d{1,6}) unexpectedly tried to connect with a different incarnation",
        r"DEADLINE_EXCEEDED: Connect\(\) timed out",
    ),
    log_pattern(
        "jax-barrier",
        "fatal",
        "shutdown barrier|reached the barrier",
        r"(?P<name>Shutdown) barrier (?:in coordination service )?has failed",
        r"# of tasks that reached the barrier: \d",
    ),
    log_pattern("jax-key", "logged", "getkeyvalue", r"GetKeyValue\(\) timed out"),
    log_pattern("jax-leader", "fatal", "coordination service", r"Failed to send RPC to coordination service"),
    log_pattern(
        "jax-fatal",
        "fatal",
        "terminating process",
        r"Terminating process because the (?:JAX distributed|coordinator)",
    ),
    log_pattern("tpu-start", "logged", "tpu backend init", r"TPU backend initialization is taking more than"),
    # Neuron
    log_pattern(
        "neuron-wait",
        "logged",
        "ccom|waited",
        r"Timeout waiting for (?:RX|TX|incoming connection).{0,80}?\(waited (?P<seconds>\d{1,9}) sec"
        r"(?:.{0,40}\[(?P<where>[^\]]{1,200}))?",
    ),
    log_pattern(
        "neuron-wait",
        "logged",
        "ccom",
        r"CCOM WARN .{0,200}?(?:[Tt]imeout|[Tt]imed out|[Ss]till waiting|Unable to run multi-instance)",
    ),
    log_pattern("neuron-wait", "logged", "missing collectives", r"missing collectives status"),
)


_GLOO_AND_STORE = (
    log_pattern(
        "gloo-absent",
        "fatal",
        "monitoredbarrier",
        r"Ranks? (?P<ranks>\d[\d, ]{0,900}) failed to pass monitoredBarrier",
    ),
    log_pattern(
        "gloo-timeout",
        "logged",
        "timed out waiting",
        r"Timed out waiting (?P<ms>\d{1,12})ms for (?:recv|send) operation",
    ),
    log_pattern(
        "gloo-connect",
        "logged",
        "gloo",
        r"Gloo (?:connectFullMesh|context initialization) failed",
        r"gloo/.{0,80}\] (?:connect |Connect timeout|timed out connecting)",
        r"gloo/.{0,120}Unable to find (?:address|interface) for",
    ),
    log_pattern(
        "port-in-use",
        "hint",
        "already in use",
        r"(?:server socket has failed to listen|^RuntimeError).{0,300}(?i:address already in use)",
    ),
    log_pattern(
        "store-timeout",
        "logged",
        "timed out|timeout",
        r"Timed out after \d{1,9} seconds waiting for clients\. (?P<came>\d{1,7})/"
        r"(?P<of>\d{1,7}) clients joined",
        r"Timed out initializing process group in store based barrier(?: on rank:? (?P<rank>\d{1,6}))?"
        r"(?:.{0,200}world_size=(?P<size>\d{1,7}), (?:worker_count|num_workers_joined)=(?P<count>\d{1,7}))?",
        r"(?:\[(?P<member>\d{1,6})\] is setting up NCCL communicator and )?retrieving ncclUniqueId from \["
        r"(?P<owner>\d{1,6})\].{0,300}(?:Socket Timeout|wait timeout)",
        r"wait timeout after \d{1,12}ms, keys",
        r"(?:Error: |what\(\): {1,3})(?:Socket Timeout|connect\(\) timed out)",
        r"RendezvousTimeoutError(?::|$)",
    ),
    log_pattern(
        "store-timeout",
        "logged",
        "client socket",
        r"[Tt]he client socket has timed out after \w{1,14} while trying to connect to \("
        r"(?P<address>[^)]{1,300})\)",
    ),
    log_pattern(
        "store-timeout",
        "hint",
        "client socket",
        r"client socket has failed to connect to any network address of \((?P<address>[^)]{1,300})\)",
    ),
    # What ranks print when a peer has gone.
    log_pattern(
        "peer-lost",
        "logged",
        "peer|gloo|remote|communicator|monitoredbarrier|c10d store|rendezvousclosed",
        r"Connection closed by peer \[",
        r"(?i:gloo).{0,200}(?:Read error|Connection (?:closed|reset)|Broken pipe|Socket "
        r"(?:unexpectedly )?closed|writev?)\b",
        r"remote process exit(?:ed|ing)",
        r"ncclRemoteError",
        r"NCCL communicator was aborted",
        r"successfully reached monitoredBarrier",
        r"connection to the C10d store has failed",
        r"Rendezvous(?:Closed|Connection)Error(?::|$)",
    ),
    log_pattern(
        "peer-lost",
        "hint",
        "connection|broken pipe|failed to recv|dump signal|socket closed",
        r"(?:TCPStore|c10d|Dist\w{1,9}Error|ncclUniqueId|NCCL WARN|CoordinationService).{0,400}?"
        r"(?P<from>[Cc]onnection (?:was likely )?(?:closed|reset)|Broken pipe|[Ff]ailed to recv"
        r"|Socket closed)",
        r"Observed flight recorder dump signal",
    ),
)


# What launchers, schedulers and shells print when a process ends.
_LAUNCHERS = (
    # A successful job also cancels the steps that it left running in the background.
    log_pattern("cancelled", "hint", "cancelled", r"STEP \S{1,40} ON \S{1,80} CANCELLED AT \S{1,40} \*\*\*"),
    log_pattern(
        "cancelled",
        "fatal",
        "cancelled|job killed",
        r"(?:JOB|STEP) [\w.+]{1,40} (?:ON \S{1,80} )?CANCELLED AT \S{1,40}(?: DUE TO "
        r"(?P<why>[A-Z ]{1,40}[A-Z]))?",
        r"PBS: job killed: (?P<limit>walltime)",
    ),
    log_pattern(
        "stopped",
        "fatal",
        "signal|keyboardinterrupt",
        r"Received (?:Signals\.)?(?P<signal>\w{1,9}) death signal",
        r"SignalException: Process \d{1,9} got signal: (?P<number>\d{1,2})",
        r"^KeyboardInterrupt\b",
        r"is killed by signal: (?:Terminated|Hangup|Interrupt)",
    ),
    log_pattern(
        "exit",
        "fatal",
        "exitcode",
        r"failed \(exitcode: (?P<code>-?\d{1,3})\) local_rank: (?P<local>\d{1,4}) \(pid: (?P<pid>\d{1,9})\)",
    ),
    log_pattern(
        "exit",
        "fatal",
        "srun: error",
        r"srun: error: (?P<host>[\w.-]{1,80}): tasks? (?P<tasks>[\d,-]{1,200}): (?:Exited with exit code "
        r"(?P<code>\d{1,3})|(?P<signal>[A-Z][a-z ]{1,24}))",
    ),
    log_pattern(
        "exit",
        "fatal",
        "terminated with",
        r"process (?P<local>\d{1,4}) terminated with (?:signal (?P<signal>SIG\w{1,9})|exit code "
        r"(?P<code>\d{1,3}))",
    ),
    log_pattern(
        "exit",
        "fatal",
        "exited on signal",
        r"process rank (?P<rank>\d{1,6}) with PID \d{1,9} on node (?P<host>[\w.-]{1,80}) exited on signal "
        r"(?P<number>\d{1,2})",
    ),
    log_pattern(
        "exit",
        "fatal",
        "return code|died with",
        r"exits with return code = (?P<code>-?\d{1,3})",
        r"died with <Signals\.(?P<signal>SIG\w{1,9})",
    ),
    log_pattern(
        "exit",
        "fatal",
        "fatal python error|killed|segmentation|bus error|core dumped",
        r"(?:Fatal Python error: |: line \d{1,6}: {1,6}\d{1,9} |^(?=[A-Za-z ]{6,18}(?: \(core dumped\))?$))"
        r"(?P<signal>Segmentation fault|Bus error|Aborted|Illegal instruction|Killed)",
    ),
)


# Lines of healthy jobs that would otherwise match one of the patterns above.
_HARMLESS = log_pattern(
    "harmless",
    "hint",
    "not a failure|nccl info|ccom info|waiting in store based|will retry|mapping failed",
    r"indicates that this is not a failure",
    r"(?:NCCL|CCOM) INFO(?!.*(?:\[rank|Watchdog))",
    r"Waiting in store based barrier",
    r"\[c10d\b.*will retry",
    r"memory mapping failed with OOM",
)
_PATTERNS = (_HARMLESS, *_OUT_OF_MEMORY, *_NCCL, *_XLA_AND_NEURON, *_GLOO_AND_STORE, *_LAUNCHERS)


_WORDS = tuple({word for pattern in _PATTERNS for word in pattern.words})
# Every keyword contains one of these stems, and most lines contain none, which makes a fast first test.
_STEMS = tuple(word for word in _WORDS if not any(other in word for other in _WORDS if other != word))
_GROUP = re.compile(r"\[PG (?:ID \d{1,9} PG GUID )?(\w{1,64})")
_RECOVERING = re.compile(
    r"(?i)retry|trying|reduc(?:e|ing) (?:the )?batch|halv|skip|caught|fall(?:ing)? ?back|decreas"
    r"|^\[?W\d{0,4} |warn"
)


def recognise(text: str) -> tuple[LogPattern, re.Match[str]] | None:
    """Returns the first pattern that matches a line, with the match."""
    lower = text.lower()
    if not any(map(lower.__contains__, _STEMS)):
        return None
    present = set(filter(lower.__contains__, _WORDS))
    for pattern in _PATTERNS:
        if not present.isdisjoint(pattern.words) and (match := pattern.regex.search(text)):
            return pattern, match
    return None


def is_hardware_fault(event: Event) -> bool:
    return event.kind == _HARDWARE_FAULT.kind and bool(_HARDWARE_FAULT.regex.search(event.whole_text))


def event_in(text: str, source: Source, file: str, line: int) -> Event | None:
    """Returns the event that a line shows when it is taken by itself."""
    if not (found := recognise(text)):
        return None
    pattern, match = found
    facts = {name: value for name, value in match.groupdict().items() if value}
    prefix = text[: match.start()]
    if group := _GROUP.search(prefix):
        facts["group"] = group[1]
    if "rank" in facts and source.rank is None:
        source = source._replace(rank=int(facts["rank"]))
    if "local" in facts:
        source = source._replace(local=int(facts["local"]))
    if host := facts.get("host") or facts.get("node"):
        source = source._replace(host=host)
    weight: Weight = (
        "hint"
        if pattern.weight == "logged" and _process_continues(pattern.kind, text, prefix)
        else pattern.weight
    )
    start = match.start("from") if "from" in facts else match.start()
    return Event(pattern.kind, weight, with_rank_in(prefix, source), file, line, text[start:], facts)


def _process_continues(kind: str, text: str, prefix: str) -> bool:
    """Whether the words around a message say that its process recovers and continues."""
    if kind.endswith("-oom"):
        # torch's own OOM message is long, and its advice uses the same words.
        around = prefix + text[-60:] if "Tried to" in text else f"{text[:160]} {text[-80:]}"
        return bool(_RECOVERING.search(around))
    return kind in ("store-timeout", "peer-lost") and bool(re.search(r"^\[W|retrying", text))
