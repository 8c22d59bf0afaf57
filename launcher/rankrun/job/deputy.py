"""The deputy: the one launcher that speaks for the job if the coordinator is lost.

It prints the verdict on a shared console, tells the receivers, and is the first to requeue. The coordinator
appoints it, and another if it leaves. Until then each launcher goes by its plan.
"""

import socket

from rankrun.core.plan import Plan
from rankrun.core.report import Outcome
from rankrun.protocol.messages import Appointment
from rankrun.protocol.pool import AgentPool, Member


def appoint_deputy(pool: AgentPool) -> None:
    """Tells each launcher whose office has changed, or that has not been told yet."""
    own_host, waiting = socket.gethostname(), set(pool.waiting)

    def preference(node: Member) -> tuple[object, ...]:
        """A waiting node knows nothing of the job, and a host's launchers are lost together."""
        return node in waiting, node.info.host == own_host, node.info.node_rank or 0, node.joined_at

    nodes = (*pool.members, *pool.observers, *pool.waiting)
    others = [node for node in nodes if not (node.lost or node.info.is_coordinator)]
    deputy = min(others, key=preference, default=None)
    for node in others:
        if node.is_deputy != (node is deputy):
            node.is_deputy = node is deputy
            node.link.send(Appointment(node.is_deputy))


def speaks_before_joining(plan: Plan, outcome: Outcome) -> bool:
    """Whether a launcher that has ended without meeting a coordinator speaks for the job."""
    rendezvous = plan.rendezvous
    if rendezvous.nnodes == 1 or rendezvous.node_rank == 0 or plan.report_mode == "job":
        return True
    if outcome == "host-lost":
        return plan.is_deputy
    # Without node ranks, any launcher might have been the coordinator.
    return rendezvous.node_rank is None and plan.prints_messages and outcome != "interrupted"
