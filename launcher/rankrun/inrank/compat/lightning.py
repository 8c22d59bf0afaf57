"""Keeps what Lightning does under plain `python` and gives up when it sees torchrun's variables.

In a job of one rank, it would take its other processes to be running already. It then raises an error, or
with `ddp_spawn` trains each of them alone. So the variables are removed, and it starts those processes.

Under SLURM, it sets the signal handler that checkpoints and requeues only if its cluster environment is a
`SLURMEnvironment`, and it prefers `TorchElasticEnvironment`. SLURM's own variables count tasks, which need
not be the ranks. So the script gets an environment that is both, and that takes the ranks from torchrun's.
"""

import os

from .. import gaps

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_CHOOSE = "_choose_and_init_cluster_environment"
_VARIABLES = "RANK LOCAL_RANK WORLD_SIZE LOCAL_WORLD_SIZE GROUP_RANK MASTER_ADDR MASTER_PORT".split()
_OWN_PROCESSES = ("spawn", "fork", "notebook")
# Parts of the names of strategies that drive several devices from one process, or have their own adapter.
_ONE_PROCESS = ("dataparallel", "xla")
# Lightning ignores SLURM in jobs with these names.
_INTERACTIVE = ("bash", "interactive")


def adapt(module: "Any") -> None:
    """Patches the module in which `Trainer` or `Fabric` chooses its cluster environment."""
    (owner,) = [each for each in vars(module).values() if isinstance(each, type) and _CHOOSE in vars(each)]
    choose = getattr(owner, _CHOOSE)

    def choose_as_alone(self: "Any") -> "Any":
        with gaps.Guard("Lightning's devices are not compared with the job's ranks"):
            if "RANKRUN_NPROC" in os.environ and "TORCHELASTIC_RUN_ID" in os.environ:
                _let_it_start_its_processes(self)
        chosen = choose(self)
        with gaps.Guard("Lightning will not checkpoint and requeue on SLURM's warning signal"):
            _keep_requeueing(module, chosen, is_given=chosen is self._cluster_environment_flag)
        return chosen

    setattr(owner, _CHOOSE, choose_as_alone)


def _let_it_start_its_processes(connector: "Any") -> None:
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


def _keep_requeueing(module: "Any", chosen: "Any", is_given: bool) -> None:
    elastic, slurm = module.TorchElasticEnvironment, module.SLURMEnvironment
    # This is asked first, since `SLURMEnvironment.detect` would print a warning.
    is_batch_job = "SLURM_NTASKS" in os.environ and os.environ.get("SLURM_JOB_NAME") not in _INTERACTIVE
    if not (is_batch_job and elastic.detect() and slurm.detect()):
        return

    class TorchElasticOnSLURM(elastic, slurm):  # type: ignore[misc, valid-type]
        def __reduce__(self) -> "Any":  # another process, such as a data loader's worker, lacks this class
            return elastic, ()

    if type(chosen) is elastic and not is_given:
        import signal

        # SLURMEnvironment's constructor rejects layouts of tasks that work here.
        chosen.auto_requeue, chosen.requeue_signal = True, signal.SIGUSR1
        chosen.__class__ = TorchElasticOnSLURM
    elif type(chosen) is slurm and elastic().world_size() > chosen.world_size():
        chosen.__class__ = TorchElasticOnSLURM  # the script's own, where a task has several ranks
