"""Makes the receivers that a launch asks for."""

from collections.abc import Callable

from rankrun.alerts.delivery import Destination, Notifier
from rankrun.alerts.events import JobName
from rankrun.alerts.metrics import MetricsFile
from rankrun.runs.recorder import Receiver


def make_receivers(
    job: JobName, scrub: Callable[[str], str], command: str | None, url: str | None, metrics_path: str | None
) -> list[Receiver]:
    destinations: list[Destination] = []
    if command:
        from rankrun.alerts.command import EventCommand

        destinations.append(EventCommand(command))
    if url:
        from rankrun.alerts.webhook import Webhook

        destinations.append(Webhook(url))
    receivers: list[Receiver] = [MetricsFile(metrics_path, job)] if metrics_path else []
    return [*receivers, Notifier(job, scrub, destinations)] if destinations else receivers
