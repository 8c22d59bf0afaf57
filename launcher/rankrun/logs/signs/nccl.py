"""NCCL, its watchdog in torch, and the GPU's own errors."""

from rankrun.logs.signs.sign import sign

_WORK = (
    r"WorkNCCL\((?:SeqNum=(?P<seq>\d{1,18}), ?)?OpType=(?P<op>\w{1,60})"
    r"(?:, ?NumelIn=(?P<numel>\d{1,20}), ?NumelOut=(?P<out>\d{1,20}))?(?:.{0,200}?Timeout\(ms\)="
    r"(?P<ms>\d{1,12}))?"
)


SIGNS = (
    sign(
        "nccl-timeout",
        "fatal",
        "worknccl|collective operation timeout",
        rf"(?:Watchdog c|C)aught collective operation timeout(?:: {_WORK})?",
    ),
    sign("nccl-timeout", "fatal", "worknccl", rf"{_WORK}.{{0,60}}timed out in blocking wait"),
    sign(
        "nccl-status",
        "logged",
        "last enqueued",
        r"(?:Timeout at NCCL work|(?:Exception|failure).{0,40} detected by watchdog at work|Received a "
        r"(?:global )?(?:dump|timeout)).{0,300}?"
        r"[Ll]ast enqueued (?:NCCL )?work: (?P<enqueued>-?\d{1,20}),"
        r"(?: last started[^,]{1,40},)? last completed (?:NCCL )?work: (?P<completed>-?\d{1,20})",
    ),
    sign(
        "nccl-desync",
        "logged",
        "didn't join",
        r"\[(?P<ranks>\d[\d, ]{0,900})\] finished collective #\d{1,18}, but didn't join",
    ),
    sign(
        "nccl-stuck",
        "fatal",
        "watchdog|heartbeat monitor",
        r"ProcessGroupNCCL's watchdog got stuck for",
        r"Heartbeat monitor timed out",
    ),
    sign(
        "mismatch",
        "fatal",
        "mismatch|op.preamble|inconsistent|truncated",
        r"Detected mismatch between collectives on ranks",
        r"op\.preamble\.length <= op\.nbytes",
        r"DDP expects same model across all ranks, but Rank \d",
        r"Message truncated : received \d",
    ),
    sign(
        "device-error",
        "logged",
        "cuda error|xid|hip error",
        r"(?:CUDA|HIP) error: (?:an illegal|device-side assert|unspecified launch|uncorrectable|misaligned"
        r"|the launch timed|unknown error|Invalid access of peer)",
        r"NVRM: Xid \([^)]{1,40}\): (?:48|74|79|95|119)\b",
    ),
    sign(
        "nccl-error",
        "logged",
        "nccl",
        r"NCCL [Ee]rror.{0,200}?(?:unhandled (?:system|cuda) error|internal error|invalid (?:usage"
        r"|argument))",
        r"NCCL operation .{0,300}failed: (?:unhandled (?:system|cuda) error|internal error|invalid usage)",
        r"nccl(?:System|Internal|UnhandledCuda)Error: ",
        r"ncclInvalid(?:Usage|Argument): ",
    ),
    sign(
        "nccl-warning",
        "hint",
        "nccl warn",
        r"NCCL WARN (?:NET/\w{1,9} ?: .{0,200}(?:Got (?:completion|async)|completed with error)|Duplicate GPU"
        r"|Error.{0,40}shared memory"
        r"|Bootstrap : no socket|Call to ibv_reg|socket\w{1,30}: (?:[Cc]onnect|exceeded))",
    ),
)
