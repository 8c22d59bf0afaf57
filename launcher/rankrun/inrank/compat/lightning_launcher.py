"""Lets Lightning start its own processes in a job of one rank, as it would under plain `python`.

With torchrun's variables it takes them to be running already. It then raises an error, or with `ddp_spawn`
trains each of them alone.
"""

import os

from .. import gaps

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_VARIABLES = "RANK LOCAL_RANK WORLD_SIZE LOCAL_WORLD_SIZE GROUP_RANK MASTER_ADDR MASTER_PORT".split()
_OWN_PROCESSES = ("spawn", "fork", "notebook")
# Parts of the names of strategies that drive several devices from one process, or have their own adapter.
_ONE_PROCESS = ("dataparallel", "xla")


def adapt(module: "Any") -> None:
    """Patches the connector that the module of `Trainer` or `Fabric` has imported."""
    connector = getattr(module, "_AcceleratorConnector", None) or module._Connector
    choose = connector._choose_and_init_cluster_environment

    def choose_as_alone(self: "Any") -> "Any":
        with gaps.Guard("Lightning's devices are not compared with the job's ranks"):
            if "RANKRUN_NPROC" in os.environ and "TORCHELASTIC_RUN_ID" in os.environ:
                _make_way(self)
        return choose(self)

    connector._choose_and_init_cluster_environment = choose_as_alone


def _make_way(connector: "Any") -> None:
    strategy, devices = connector._strategy_flag, len(connector._parallel_devices)
    name = strategy if isinstance(strategy, str) else type(strategy).__name__.lower()
    kinds = name + type(connector.accelerator).__name__.lower()
    if devices < 2 or name == "dp" or any(part in kinds for part in _ONE_PROCESS):
        return
    start_method = getattr(strategy, "_start_method", name)
    is_alone = os.environ.get("WORLD_SIZE") == "1"
    if is_alone and os.environ["RANKRUN_NPROC"] == "default":
        for variable in [n for n in os.environ if n in _VARIABLES or n.startswith("TORCHELASTIC_")]:
            del os.environ[variable]
    elif is_alone or any(part in start_method for part in _OWN_PROCESSES):
        gaps.report(
            f"Lightning is set to start {devices} processes, but takes this rank's variables for theirs\n"
            "It will raise an error, or the processes will not train together.",
            code="script-starts-ranks",
        )
