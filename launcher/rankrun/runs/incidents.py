"""Works out the time that a job's incidents cost, and summarises them as text."""

from collections.abc import Sequence
from dataclasses import dataclass

from rankrun.core.report import Incident
from rankrun.runs.layout import ReportSummary
from rankrun.runs.text import count, exact_duration, format_time, one_line, table
from rankrun_preflight.ranksets import name_hosts

MAX_LISTED = 20
_MAX_CAUSES = 5
_LATEST_OF_MANY = 5


@dataclass(frozen=True)
class Loss:
    """An incident and the seconds that it cost. They are None if it lasted until an unknown time."""

    incident: Incident
    seconds: float | None

    @property
    def when(self) -> str:
        return format_time(self.incident.began, "%b %d %H:%M:%S")

    @property
    def lost(self) -> str:
        return "unknown" if self.seconds is None else exact_duration(self.seconds)

    @property
    def hosts(self) -> str:
        return name_hosts(self.incident.cause.hosts)

    @property
    def headline(self) -> str:
        return self.incident.cause.headline

    @property
    def known_cause(self) -> str:
        """The line that says what an exception means, as for a hardware error, or ""."""
        last = self.incident.cause.message.rpartition("\n")[2]
        return last if last.startswith("Cause: ") else ""


@dataclass(frozen=True)
class Downtime:
    """The time that a job lost to incidents between the Unix times `started` and `until`, where known."""

    losses: tuple[Loss, ...]
    started: float | None
    until: float | None
    is_live: bool

    @classmethod
    def of(
        cls,
        incidents: Sequence[Incident],
        started: float | None,
        until: float | None,
        is_live: bool = False,
    ) -> "Downtime":
        losses = []
        for incident, later in zip(incidents, (*incidents[1:], None), strict=False):
            # The next incident takes over from one that is still open, so that no second counts twice.
            ends = [incident.resumed, later.began if later else None]
            end = min((each for each in ends if each is not None), default=until)
            losses.append(Loss(incident, None if end is None else max(0.0, end - incident.began)))
        return cls(tuple(losses), started, until, is_live)

    @classmethod
    def of_report(cls, report: ReportSummary, until: float | None, is_live: bool = False) -> "Downtime":
        started = report.run.start_time if report.run else None
        return cls.of(report.incidents, started, until, is_live)

    @property
    def total(self) -> float:
        return _total(self.losses)

    @property
    def spans(self) -> list[tuple[float, float]]:
        """When each loss began and ended."""
        return [(loss.incident.began, loss.incident.began + (loss.seconds or 0.0)) for loss in self.losses]

    @property
    def span(self) -> float:
        """How long the job ran, or 0 if that is not known."""
        return 0.0 if self.started is None or self.until is None else max(0.0, self.until - self.started)

    @property
    def is_exact(self) -> bool:
        """Whether progress was seen after each incident. A job may also work where the watch sees none."""
        return all(loss.incident.resumed is not None for loss in self.losses)

    @property
    def headline(self) -> str:
        incidents = count(len(self.losses), "incident") + (" so far" if self.is_live else "")
        total = exact_duration(self.total)
        if self.losses[-1].seconds is None:
            return f"{incidents}; time lost before the last: {total}" if self.total else incidents
        if not self.is_exact:
            return f"{incidents}; time lost: up to {total}"
        if self.span and self.total <= self.span:
            total += f", {self.total / self.span:.1%} of the run's {exact_duration(self.span)}"
        return f"{incidents}; time lost: {total}"

    @property
    def notes(self) -> list[str]:
        notes = ["Time lost runs until training resumed, and excludes work redone since the last checkpoint."]
        if self.is_live and self.losses[-1].incident.resumed is None:
            notes.append("No progress has been seen since the last incident.")
        elif not self.is_exact:
            notes.append("Where no progress was seen, it runs until the next incident or the job's end.")
        return notes

    def by_cause(self) -> list[tuple[str, str, str, str]]:
        """Returns the number, time lost, hosts and code of each kind of incident, the costliest first."""
        alike: dict[tuple[str, str], list[Loss]] = {}
        for loss in self.losses:
            alike.setdefault((loss.hosts, loss.incident.cause.code), []).append(loss)
        return [
            (str(len(losses)), exact_duration(_total(losses)), hosts, code)
            for (hosts, code), losses in sorted(alike.items(), key=lambda item: -_total(item[1]))
        ]


def _total(losses: Sequence[Loss]) -> float:
    return sum(loss.seconds or 0.0 for loss in losses)


def summary(downtime: Downtime, where_all_are: str, limit: int = MAX_LISTED) -> str:
    """Lists the incidents, or returns "". Of more than `limit`, it lists the causes and the latest few."""
    if not downtime.losses:
        return ""
    shown = (
        downtime.losses if len(downtime.losses) <= limit else downtime.losses[-min(limit, _LATEST_OF_MANY) :]
    )
    lines = []
    if len(downtime.losses) > MAX_LISTED:
        causes = downtime.by_cause()
        lines += table([("incidents", "lost", "hosts", "cause"), *causes[:_MAX_CAUSES]])
        if len(causes) > _MAX_CAUSES:
            lines.append(f"and {len(causes) - _MAX_CAUSES} more")
        lines.append("")
    if len(shown) < len(downtime.losses):
        lines.append(f"The last {len(shown)} follow; {where_all_are} shows them all.")
    lines += [*_rows(shown), "", *downtime.notes]
    return "\n".join([downtime.headline, "", *(line and f"  {line}" for line in lines)])


def _rows(losses: Sequence[Loss]) -> list[str]:
    rows = [("when", "lost", "hosts", "cause and action")]
    for loss in losses:
        cause = f"{one_line(loss.headline, 90)} [{loss.incident.cause.code}]"
        rows.append((loss.when, loss.lost, one_line(loss.hosts, 30) or "-", cause))
        rows += [("", "", "", line) for line in (loss.known_cause, loss.incident.action) if line]
    return table(rows)
