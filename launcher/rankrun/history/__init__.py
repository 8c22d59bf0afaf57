"""Each job's last good run, so that a failure can show what has changed since."""

from rankrun.history.changes import changes_since_last_good
from rankrun.history.records import remember
from rankrun.history.snapshot import Snapshot, take_snapshot

__all__ = ["Snapshot", "changes_since_last_good", "remember", "take_snapshot"]
