"""What launchers, schedulers and shells say of a process's end."""

from rankrun.logs.signs.sign import sign

SIGNS = (
    # A job that ends well cancels the steps that it left in the background.
    sign("cancelled", "hint", "cancelled", r"STEP \S{1,40} ON \S{1,80} CANCELLED AT \S{1,40} \*\*\*"),
    sign(
        "cancelled",
        "fatal",
        "cancelled|job killed",
        r"(?:JOB|STEP) [\w.+]{1,40} (?:ON \S{1,80} )?CANCELLED AT \S{1,40}(?: DUE TO "
        r"(?P<why>[A-Z ]{1,40}[A-Z]))?",
        r"PBS: job killed: (?P<limit>walltime)",
    ),
    sign(
        "stopped",
        "fatal",
        "signal|keyboardinterrupt",
        r"Received (?:Signals\.)?(?P<signal>\w{1,9}) death signal",
        r"SignalException: Process \d{1,9} got signal: (?P<number>\d{1,2})",
        r"^KeyboardInterrupt\b",
        r"is killed by signal: (?:Terminated|Hangup|Interrupt)",
    ),
    sign(
        "exit",
        "fatal",
        "exitcode",
        r"failed \(exitcode: (?P<code>-?\d{1,3})\) local_rank: (?P<local>\d{1,4}) \(pid: (?P<pid>\d{1,9})\)",
    ),
    sign(
        "exit",
        "fatal",
        "srun: error",
        r"srun: error: (?P<host>[\w.-]{1,80}): tasks? (?P<tasks>[\d,-]{1,200}): (?:Exited with exit code "
        r"(?P<code>\d{1,3})|(?P<signal>[A-Z][a-z ]{1,24}))",
    ),
    sign(
        "exit",
        "fatal",
        "terminated with",
        r"process (?P<local>\d{1,4}) terminated with (?:signal (?P<signal>SIG\w{1,9})|exit code "
        r"(?P<code>\d{1,3}))",
    ),
    sign(
        "exit",
        "fatal",
        "exited on signal",
        r"process rank (?P<rank>\d{1,6}) with PID \d{1,9} on node (?P<host>[\w.-]{1,80}) exited on signal "
        r"(?P<number>\d{1,2})",
    ),
    sign(
        "exit",
        "fatal",
        "return code|died with",
        r"exits with return code = (?P<code>-?\d{1,3})",
        r"died with <Signals\.(?P<signal>SIG\w{1,9})",
    ),
    sign(
        "exit",
        "fatal",
        "fatal python error|killed|segmentation|bus error|core dumped",
        r"(?:Fatal Python error: |: line \d{1,6}: {1,6}\d{1,9} |^(?=[A-Za-z ]{6,18}(?: \(core dumped\))?$))"
        r"(?P<signal>Segmentation fault|Bus error|Aborted|Illegal instruction|Killed)",
    ),
)
