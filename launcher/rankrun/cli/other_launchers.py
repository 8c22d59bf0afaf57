"""Recognises the options of other launchers, and rewrites what the user typed into a command that works."""

import os
import shlex
from collections.abc import Callable, Collection, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from rankrun.config.options import NOT_FOR_WRAP, Option
from rankrun_preflight.redaction import Redactor


class Launcher(NamedTuple):
    """Another launcher's options, spelt with underscores. A name in `switches` or `others` may have a *."""

    command: str
    equivalents: Mapping[str, str]  # rankrun's words for an option, with {} for its value
    switches: str  # all that take no value
    others: str = ""  # those that take a value, and have no equivalent
    shared: str = ""  # those that rankrun has under the same name
    aliases: Mapping[str, str] = {}
    counts_all_nodes: bool = False  # its number of processes is the job's, and not one node's
    fills_gpus: bool = False  # it starts a rank for each GPU unless it is given a number

    def has(self, name: str) -> bool:
        return name in self.equivalents or _matches(name, f"{self.switches} {self.others}")


LAUNCHERS = (
    Launcher("torch.distributed.launch", {"--use_env": ""}, "--use_env"),
    Launcher(
        "accelerate launch",
        {
            "--num_processes": "--nproc-per-node {}",
            "--num_machines": "--nnodes {}",
            "--machine_rank": "--node-rank {}",
            "--main_process_ip": "--master-addr {}",
            "--main_process_port": "--master-port {}",
            "--gpu_ids": "--env CUDA_VISIBLE_DEVICES={}",
            "--num_cpu_threads_per_process": "--env OMP_NUM_THREADS={}",
            "--multi_gpu": "",
            "--same_network": "",
        },
        switches="--multi_gpu --same_network --cpu --quiet --debug --use_deepspeed --use_fsdp --use_xpu "
        "--use_megatron_lm --use_parallelism_config --ipex --enable_cpu_affinity --dynamo_use_* "
        "--downcast_bf16 --tpu_cluster --no_tpu_cluster --tpu_use_sudo --fp8_use_autocast_during_eval",
        others="--config_file --mixed_precision --dynamo_* --deepspeed_config_file --deepspeed_hostfile "
        "--deepspeed_*_filter --deepspeed_m* --zero_stage --zero3_* --offload_*_device --offload_*_nvme_path "
        "--gradient_accumulation_steps --gradient_clipping --fsdp_* --megatron_lm_* --fp8_* --aws_* --vm "
        "--parallelism_config_* --main_training_function --mpirun_*",
        shared="--tee --log_dir --role --rdzv_backend --rdzv_conf --max_restarts --monitor_interval --module "
        "--no_python",
        aliases={"-q": "--quiet"},
        counts_all_nodes=True,
        fills_gpus=True,
    ),
    Launcher(
        "deepspeed",
        {
            "--num_gpus": "--nproc-per-node {}",
            "--num_nodes": "--nnodes {}",
            "--hostfile": "--hostfile {}",
            "--no_local_rank": "",
        },
        switches="--no_local_rank --no_ssh --no_ssh_check --force_multi --save_pid --quiet "
        "--bind_cores_to_rank",
        others="--include --exclude --launcher --launcher_args --enable_each_rank_log --autotuning "
        "--bind_core_list --ssh_port --venv_script --log_level",
        shared="--hostfile --master_addr --master_port --node_rank --module --no_python",
        aliases={
            "--num_accelerators": "--num_gpus",
            "-H": "--hostfile",
            "-i": "--include",
            "-e": "--exclude",
            "-q": "--quiet",
        },
        fills_gpus=True,
    ),
)
# People also type these with no other launcher in mind.
_COMMON = {"--debug", "--log_level", "--quiet"}
# `rankrun memory` starts nothing, so it needs only to read such a file.
_FOR_MEMORY = {"--config_file": "--settings-from {}", "--deepspeed_config_file": "--settings-from {}"}


class _Typed(NamedTuple):
    """An option as the user gave it. `value` is empty for a switch."""

    name: str
    value: tuple[str, ...]
    is_ours: bool


def advice(
    command: str,
    words: Sequence[str],
    option_for: Callable[[str], Option[Any] | None],
    names: Collection[str],
) -> str:
    """Says what to run instead, if one launcher has all the options that are not among `command`'s `names`.

    Otherwise it returns an empty string.
    """
    words = Redactor(os.environ, words).arguments
    is_launch = command not in ("rankrun memory", "rankrun rehearse")
    for launcher in LAUNCHERS:
        options, script = _split(words, launcher, option_for)
        foreign = {option.name for option in options if not option.is_ours}
        if foreign <= _COMMON or not all(map(launcher.has, foreign)):
            continue
        if command == "rankrun wrap":
            return f"it belongs to {launcher.command}, so put it after that command"
        if not is_launch:
            launcher = launcher._replace(
                equivalents={**launcher.equivalents, **_FOR_MEMORY}, fills_gpus=False
            )
        ways = []
        if (own := _for_rankrun(options, launcher, names)) is not None:
            ways.append(f"Run:\n\n  {command} {shlex.join([*own, *script])}")
        if is_launch and launcher.others:
            lead = (
                "Or keep that launcher and its settings" if ways else "Put rankrun in front of that launcher"
            )
            lead += " (this also starts the job)" if command == "rankrun check" else ""
            wrapped, left_out = _for_wrap(options, launcher)
            ways.append(f"{lead}:\n\n  rankrun wrap {shlex.join([*wrapped, *script])}")
            if left_out:
                ways.append(f"This leaves out {', '.join(left_out)}, which {launcher.command} decides.")
        if ways:
            return f"it belongs to {launcher.command}. " + "\n\n".join(ways)
    return ""


def _split(
    words: Sequence[str], launcher: Launcher, option_for: Callable[[str], Option[Any] | None]
) -> tuple[list[_Typed], list[str]]:
    """The options, and the script with its arguments."""
    options, rest, command = [], list(words), launcher.command.split()
    while rest and rest[0].startswith("-") and rest[0] not in ("-", "--"):
        spelling, equals, value = rest.pop(0).partition("=")
        if not spelling.startswith("--") and len(spelling) > 2:  # as in -t3
            spelling, equals, value = spelling[:2], "=", spelling[2:] + equals + value
        if ours := option_for(spelling):
            name, takes_value = f"--{ours.name}", ours.kind != "switch"
        else:
            name = launcher.aliases.get(_underscored(spelling), _underscored(spelling))
            takes_value = not _matches(name, launcher.switches)
        values = (value,) if equals else (rest.pop(0) if rest else "VALUE",) if takes_value else ()
        options.append(_Typed(name, values, ours is not None))
        if rest[: len(command)] == command:  # the user has typed the launcher too
            del rest[: len(command)]
    return options, rest


def _for_rankrun(options: Sequence[_Typed], launcher: Launcher, names: Collection[str]) -> list[str] | None:
    """The options in rankrun's words, or None if one has no equivalent."""
    words: list[str] = []
    for name, value, is_ours in options:
        if is_ours:
            words += [name, *value]
        elif name not in launcher.equivalents:
            return None
        elif value not in (("all",), ("-1",)):  # these mean the default
            text, equivalent = "".join(value), launcher.equivalents[name].split()
            if "--nproc-per-node" in equivalent and launcher.counts_all_nodes:
                nodes = _count_nodes(options)
                if not (text.isdecimal() and nodes and int(text) % nodes == 0):
                    return None
                text = str(int(text) // nodes)
            words += [word.format(text) for word in equivalent]
    if launcher.fills_gpus and {"--nproc-per-node", "--hostfile"}.isdisjoint(words):
        words += ["--nproc-per-node", "gpu"]
    return words if all(word[2:] in names for word in words if word.startswith("--")) else None


def _for_wrap(options: Sequence[_Typed], launcher: Launcher) -> tuple[list[str], list[str]]:
    """rankrun's own options, and then the launcher with all those that it has a name for.

    The second list has the options that neither `wrap` nor the launcher takes.
    """
    theirs = {words.removesuffix(" {}"): name for name, words in launcher.equivalents.items()}
    theirs |= {name.replace("_", "-"): name for name in launcher.shared.split()}
    refused = {f"--{option.name}" for option in NOT_FOR_WRAP}
    before, after, left_out = [], [], []
    for name, value, is_ours in options:
        is_no_count = name in ("--nproc-per-node", "--nnodes") and not "".join(value).isdecimal()
        if is_no_count or (name in refused and name not in theirs):
            left_out.append(name)
        elif is_ours and name not in theirs:
            before += [name, *value]
        elif name == "--nproc-per-node" and launcher.counts_all_nodes:
            after += [theirs[name], str(int(value[0]) * (_count_nodes(options) or 1))]
        else:
            after += [theirs[name] if is_ours else name, *value]
    return [*before, *launcher.command.split(), *after], left_out


def _count_nodes(options: Sequence[_Typed]) -> int:
    """Returns 0 if the count is not a number."""
    given = ["1", *("".join(each.value) for each in options if each.name in ("--num_machines", "--nnodes"))]
    return int(given[-1]) if given[-1].isdecimal() else 0


def _underscored(spelling: str) -> str:
    return spelling[:2] + spelling[2:].replace("-", "_")


def _matches(name: str, patterns: str) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns.split())
