"""Keeps Lightning's checkpoint-and-requeue under SLURM.

Lightning sets that signal handler only if its cluster environment is a `SLURMEnvironment`, and it prefers
`TorchElasticEnvironment` when it sees torchrun's variables. SLURM's own variables count tasks, which need not
be the ranks. So the script gets an environment that is both, and that takes the ranks from torchrun's.
"""

import os

from .. import gaps

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

# Lightning ignores SLURM in jobs with these names.
_INTERACTIVE = ("bash", "interactive")
_guard = gaps.Guard("Lightning will not checkpoint and requeue on SLURM's warning signal")


def adapt(connector: "Any") -> None:
    """Patches the module in which `Trainer` or `Fabric` chooses its cluster environment."""
    if "SLURM_NTASKS" not in os.environ:
        return
    elastic, slurm = connector.TorchElasticEnvironment, connector.SLURMEnvironment
    method = "_choose_and_init_cluster_environment"
    (owner,) = [each for each in vars(connector).values() if isinstance(each, type) and method in vars(each)]
    choose = getattr(owner, method)

    class TorchElasticOnSLURM(elastic, slurm):  # type: ignore[misc, valid-type]
        def __reduce__(self) -> "Any":  # another process, such as a data loader's worker, lacks this class
            return elastic, ()

    def choose_both(self: "Any") -> "Any":
        chosen = choose(self)
        with _guard:
            if not (_is_batch_job() and elastic.detect() and slurm.detect()):
                return chosen
            if type(chosen) is elastic and chosen is not self._cluster_environment_flag:
                import signal

                # SLURMEnvironment's constructor rejects layouts of tasks that work here.
                chosen.auto_requeue, chosen.requeue_signal = True, signal.SIGUSR1
                chosen.__class__ = TorchElasticOnSLURM
            elif type(chosen) is slurm and elastic().world_size() > chosen.world_size():
                chosen.__class__ = TorchElasticOnSLURM  # the script's own, where a task has several ranks
        return chosen

    setattr(owner, method, choose_both)


def _is_batch_job() -> bool:
    """Asked before `SLURMEnvironment.detect`, which would otherwise print a warning."""
    return "SLURM_NTASKS" in os.environ and os.environ.get("SLURM_JOB_NAME") not in _INTERACTIVE
