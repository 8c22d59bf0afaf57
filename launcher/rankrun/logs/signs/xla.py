"""XLA, JAX's coordination service and Neuron's collectives."""

from rankrun.logs.signs.sign import sign

SIGNS = (
    sign("xla-unstuck", "hint", "unstuck", r"[Tt]hread is unstuck(?: waiting for `(?P<name>[^`]{0,400})`)?"),
    sign(
        "xla-stuck",
        "logged",
        "may be stuck",
        r"This thread has been waiting for (?:`?(?P<name>[^`]{0,600}?)`? for )?(?P<seconds>\d{1,6}) ?"
        r"(?:seconds|s) and may be stuck",
    ),
    sign(
        "xla-stuck",
        "fatal",
        "termination timeout",
        r"Termination timeout (?:for `?(?P<name>[^`]{0,600}?)`? )?of (?P<seconds>\d{1,6}) ?(?:seconds"
        r"|s) exceeded",
    ),
    sign(
        "jax-barrier",
        "fatal",
        "barrier timed out",
        r"Barrier timed out\. (?:Barrier_id|Id): (?P<name>(?:\[op=\d+\] )?\S{1,200})",
    ),
    sign(
        "jax-heartbeat",
        "fatal",
        "heartbeat",
        r"(?:The following tasks are )?unhealthy \(stopped sending heartbeats\)",
        r"Task (?:/job:\S{1,60}/task:)?(?P<task>\d{1,6}) heartbeat timeout",
    ),
    sign(
        "jax-start",
        "fatal",
        "registration failed|jax controller|registertask|incarnation|connect() timed",
        r"cluster registration failed",
        r"Failed to connect to distributed JAX controller",
        r"CoordinationService/RegisterTask",
        r"(?:task:|\b)(?P<twice>\d{1,6}) unexpectedly tried to connect with a different incarnation",
        r"DEADLINE_EXCEEDED: Connect\(\) timed out",
    ),
    sign(
        "jax-barrier",
        "fatal",
        "shutdown barrier|reached the barrier",
        r"(?P<name>Shutdown) barrier (?:in coordination service )?has failed",
        r"# of tasks that reached the barrier: \d",
    ),
    sign("jax-key", "logged", "getkeyvalue", r"GetKeyValue\(\) timed out"),
    sign("jax-leader", "fatal", "coordination service", r"Failed to send RPC to coordination service"),
    sign(
        "jax-fatal",
        "fatal",
        "terminating process",
        r"Terminating process because the (?:JAX distributed|coordinator)",
    ),
    sign("tpu-start", "logged", "tpu backend init", r"TPU backend initialization is taking more than"),
    # Neuron
    sign(
        "neuron-wait",
        "logged",
        "ccom|waited",
        r"Timeout waiting for (?:RX|TX|incoming connection).{0,80}?\(waited (?P<seconds>\d{1,9}) sec"
        r"(?:.{0,40}\[(?P<where>[^\]]{1,200}))?",
    ),
    sign(
        "neuron-wait",
        "logged",
        "ccom",
        r"CCOM WARN .{0,200}?(?:[Tt]imeout|[Tt]imed out|[Ss]till waiting|Unable to run multi-instance)",
    ),
    sign("neuron-wait", "logged", "missing collectives", r"missing collectives status"),
)
