"""Every option, once. The command line, the variables, the job file and the help all come from this table."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from rankrun.config import values as v
from rankrun.core.flags import parse_switch
from rankrun.core.plan import StreamChoice
from rankrun.platforms import PLATFORMS
from rankrun.platforms.hostlist import parse_hosts
from rankrun.ranks.numa import MODES as NUMA_MODES
from rankrun.runtimes import RUNTIMES
from rankrun_preflight.memory.presets import PRESETS
from rankrun_preflight.memory.settings import CHOICES, LORA_TARGETS
from rankrun_preflight.ranksets import parse_ranks

# The options that were given on the command line, by key, as text.
Typed = Mapping[str, Sequence[str]]


@dataclass(frozen=True)
class Option:
    """A "many" option collects its values from all sources. A "path" in a job file is relative to that file."""

    name: str
    metavar: str
    parse: Callable[[str], Any]
    help: str
    default: Any = None
    kind: Literal["value", "switch", "many", "path"] = "value"
    short: str = ""

    @property
    def key(self) -> str:
        return self.name.replace("-", "_")


def _switch(name: str, help: str, short: str = "") -> Option:
    return Option(name, "", parse_switch, help, False, "switch", short)


def _choice(name: str, names: tuple[str, ...], help: str, default: str | None = None) -> Option:
    return Option(name, "NAME", v.Choice(names), f"{help}: {', '.join(names)}.", default)


def _setting(name: str, help: str) -> Option:
    return _choice(name, tuple(map(str, CHOICES[name.replace("-", "_")])), help)


_count = v.integer(1)

# fmt: off
NODES = (
    Option("nnodes", "N", v.node_count, "Number of nodes, or MIN:MAX for an elastic job (default 1).", 1),
    Option("nproc-per-node", "N", v.rank_count, "Ranks on this node: a number, auto, gpu, tpu, neuron or cpu (default 1).", 1),
    Option("node-rank", "N", v.integer(0), "This node's number, in a static rendezvous (default 0).", 0),
    Option("master-addr", "HOST", v.optional_host, "Node 0's address, in a static rendezvous.", "127.0.0.1"),
    Option("master-port", "PORT", v.integer(0, 65535), "Its port (default 29500; a free one on one node)."),
    Option("rdzv-backend", "NAME", v.Choice(("static", "c10d")), "static (default), or c10d to have node ranks assigned.", "static"),
    Option("rdzv-endpoint", "HOST[:PORT]", v.endpoint, "Where the launchers meet (default port 29400)."),
    Option("rdzv-id", "ID", str, "The job's name, the same on all nodes."),
    Option("rdzv-conf", "K=V,...", v.rendezvous_settings, "join_timeout, timeout, last_call_timeout and is_host.", {}),
    _switch("standalone", "One node, on a free port."),
    Option("local-addr", "HOST", v.host, "The address at which others reach this node, with c10d."),
    Option("role", "NAME", str, "The ranks' role. Each role may run its own script.", "default"),
)
HOSTS = (
    Option("platform", "NAME", v.platform, f"Detected by default: {', '.join(PLATFORMS)}."),
    Option("hosts", "A,B", parse_hosts, "Start on these hosts through ssh, such as gpu[01-04]."),
    Option("hostfile", "FILE", v.nonempty, "The same, from a plain, MPI or DeepSpeed host file.", kind="path"),
    Option("tpu", "NAME", v.nonempty, "Start on all workers of this TPU, through gcloud."),
    Option("zone", "ZONE", v.nonempty, "The TPU's zone."),
    Option("project", "ID", v.nonempty, "The TPU's project."),
    _switch("internal-ip", "Reach the TPU's workers at their internal addresses."),
    _switch("tunnel-through-iap", "Reach them through Identity-Aware Proxy."),
    Option("remote-python", "PATH", v.nonempty, "The hosts' interpreter (default: this one; python3 on a TPU)."),
    Option("ray-resources", "K=N,...", v.amounts, "What each Ray node reserves, such as GPU=8 (default: inferred).", {}),
)
PROCESSES = (
    _switch("module", "Run SCRIPT as a module, like python -m.", "m"),
    _switch("no-python", "Run SCRIPT as a program."),
    _switch("run-path", "Run SCRIPT with rankrun's own interpreter."),
    Option("max-restarts", "N", v.integer(0), "Restart all ranks up to N times after a failure.", 0),
    Option("shutdown-timeout", "SECONDS", v.seconds, "Grace period before SIGKILL (default 30)."),
    Option("signals-to-handle", "NAMES", v.signal_names, "Signals that end the job.", ("SIGTERM", "SIGINT", "SIGHUP", "SIGQUIT")),
    _switch("virtual-local-rank", "Give each rank LOCAL_RANK=0 and one visible GPU."),
    _choice("numa-binding", NUMA_MODES, "Bind each rank to CPUs near its GPU"),
    Option("monitor-interval", "SECONDS", v.seconds, "No effect: exits are noticed at once."),
    _choice("start-method", ("spawn", "fork", "forkserver"), "No effect; ranks behave as new processes", "spawn"),
)
OUTPUT = (
    Option("log-dir", "DIR", str, "Folder for logs and error files.", kind="path"),
    Option("redirects", "STREAMS", v.streams, "To log files: 1 stdout, 2 stderr, 3 both, or 0:1,1:2.", StreamChoice(), short="r"),
    Option("tee", "STREAMS", v.streams, "To log files and the console.", StreamChoice(), short="t"),
    Option("local-ranks-filter", "RANKS", v.optional_ranks, "Show only these local ranks on the console."),
    Option("duplicate-stdout-filters", "TEXTS", v.filters, "Copy matching lines to filtered_stdout.log.", ()),
    Option("duplicate-stderr-filters", "TEXTS", v.filters, "Copy matching lines to filtered_stderr.log.", ()),
    Option("logs-specs", "NAME", str, "Only default; plug-ins are not supported.", "default"),
    _choice("event-log-handler", ("null", "console", "dynamic_rendezvous"), "Where rank events go", "null"),
)
JOB = (
    Option("config", "FILE", v.nonempty, "A TOML job file."),
    Option("flag", "NAME=VALUE", v.flag, "Declare a feature flag.", kind="many"),
    Option("gate", "NAME=RANKS", v.gate, "Limit a flag's side effects to ranks such as 0-3,7.", kind="many"),
    Option("env", "NAME[=VALUE]", v.variable, "Set a variable for the ranks.", kind="many"),
    Option("join-timeout", "SECONDS", v.seconds, "How long to wait for all nodes (default 900; 600 with c10d)."),
    Option("hang-timeout", "SECONDS", v.seconds, "Stop the job when ranks have waited this long for another."),
    _switch("no-watch", "Do not watch the ranks' collectives, stacks and exceptions."),
    _switch("cold-start", "Let each rank import the framework itself, instead of forking it from one import."),
    _switch("dry-run", "Print what would be started, and stop."),
    Option("report", "FILE", v.nonempty, "Write the outcome and findings as JSON.", kind="path"),
    Option("html", "FILE", v.nonempty, "Write them as a page, with the ranks' timeline and stacks.", kind="path"),
)
PREFLIGHT = (
    _choice("runtime", tuple(RUNTIMES), "The job's framework, detected by default"),
    Option("skip", "CHECK", v.words, "Skip a check, or silence a finding by its code.", kind="many"),
    _switch("no-preflight", "Skip all checks."),
    _switch("strict", "Refuse on warnings too."),
    Option("shared-dir", "DIR", v.nonempty, "Prove that a folder is the same writable storage on all hosts.", kind="many"),
    Option("output-dir", "DIR", v.nonempty, "Prove that each host can write in a folder.", kind="many"),
    Option("known-issues", "FILE", v.nonempty, "A site's own file of known issues.", kind="many"),
    Option("scan-knowledge", "FILE", v.nonempty, "A table of your own rank queries and collectives.", kind="many"),
    Option("scan-baseline", "FILE", v.nonempty, "Leave out the scan's findings that this file accepts.", kind="path"),
    Option("probe-timeout", "SECONDS", v.seconds, "Deadline for the trial collective."),
)
MEMORY_SETTINGS = (
    _setting("workload", "What the job does (default training)"),
    Option("world-size", "N", _count, "Cores in the job (default: its ranks)."),
    Option("tp", "N", _count, "Tensor-parallel degree.", 1),
    Option("pp", "N", _count, "Pipeline-parallel degree.", 1),
    Option("cp", "N", _count, "Context-parallel degree.", 1),
    Option("ep", "N", _count, "Expert-parallel degree."),
    Option("virtual-stages", "N", _count, "Pipeline stages on each rank, when interleaved."),
    Option("sequence-parallel", "on|off", parse_switch, "Whether TP splits norms and residuals too."),
    Option("zero", "STAGE", v.integer(0, 3), "ZeRO stage; 3 is FSDP (default 0)."),
    Option("shard-size", "N", _count, "Ranks that share one copy of the state, in hybrid sharding."),
    _setting("engine", "What shards the state"),
    Option("micro-batch", "N", _count, "Sequences in one forward pass, or in the KV cache."),
    Option("seq-len", "N", _count, "Tokens in a sequence."),
    Option("grad-accum", "N", _count, "Micro-batches in a step."),
    _setting("precision", "Number formats"),
    _setting("gradient-precision", "Gradients as they are summed"),
    _setting("optimizer", "The optimizer (default adam)"),
    _setting("optimizer-step", "How it steps"),
    Option("lora-rank", "N", v.integer(0), "Train LoRA adapters of this rank, and freeze the rest."),
    Option("lora-targets", "A,B", v.some_of(LORA_TARGETS), f"all, or some of {', '.join(LORA_TARGETS)} (default q,v)."),
    _setting("quantization", "Of frozen weights"),
    _setting("activation-checkpointing", "What is recomputed"),
    _setting("attention", "Eager attention keeps its scores"),
    _setting("loss", "How the cross entropy is computed"),
    Option("loss-chunks", "N", _count, "Chunks of a chunked loss (default 8)."),
    _setting("offload", "What lives in the host's memory"),
    _switch("compile", "The layers run under torch.compile."),
    _setting("loading", "How weights reach the device"),
    _setting("kv-cache", "Its number format"),
    Option("prefill-tokens", "N", _count, "Tokens in one forward pass of inference (default: all)."),
    Option("max-sequences", "N", _count, "Sequences sampled in one step (default: the micro-batch)."),
    _setting("sampler", "How top-k and top-p are done"),
    Option("memory-fraction", "X", v.fraction, "The part of the device that the framework allows itself."),
)
MEMORY = (
    Option("model", "NAME", v.nonempty, "A Hugging Face config.json, its folder, or a hub name.", kind="path"),
    Option("device", "NAME", v.nonempty, "Such as h100, p5.48xlarge, v6e-16, trn1 or cpu (default: the one found)."),
    _choice("preset", tuple(PRESETS), "The job has this framework's defaults"),
    Option("settings-from", "FILE", v.nonempty, "Read a DeepSpeed, accelerate, HF Trainer or MaxText config.", kind="many"),
    *MEMORY_SETTINGS,
)
REHEARSAL = (
    _switch("rehearse", "Rehearse the script on imaginary devices before the launch."),
    Option("rehearsal-steps", "N", v.integer(2), "Optimizer steps before a loop is cut short (default 3).", 3),
    Option("rehearsal-seconds", "SECONDS", v.seconds, "End it after this long (default 300).", 300.0),
    Option("rehearsal-ram", "GIB", _count, "End it when its ranks take this much RAM (default 8).", 8),
    _switch("allow-network", "Let the rehearsed script download what it needs."),
)
REHEARSAL_ALONE = (
    Option("ranks", "RANKS", parse_ranks, "Rehearse these ranks too, such as 1,8-9."),
    _switch("show-output", "Show the end of what each rank printed."),
)
JSON = _switch("json", "Print the report as JSON on standard output.")
# fmt: on

TORCHRUN = (*NODES, *PROCESSES, *OUTPUT)
SECTIONS = {
    "Nodes": NODES,
    "Other hosts": HOSTS,
    "Processes": PROCESSES,
    "Output": OUTPUT,
    "Job": JOB,
    "Checks": PREFLIGHT,
    "Memory check": MEMORY,
    "Rehearsal": REHEARSAL,
}
LAUNCH = tuple(option for section in SECTIONS.values() for option in section)
BY_KEY = {option.key: option for option in (*LAUNCH, *REHEARSAL_ALONE, JSON)}
