"""Diagnoses hangs and failures, and names the ranks at fault. Everything here is a pure function of facts."""

# The finding codes with which the watch stops a job, and those with which it only warns.
ERROR_CODES = (
    "collective-mismatch",
    "collective-data-mismatch",
    "collective-skipped",
    "collective-cycle",
    "collective-gated",
    "world-unfilled",
    "rendezvous-mismatch",
    "hang-timeout",
)
WARNING_CODES = ("ranks-waiting", "collectives-differ", "watch-limited", "job-smaller")
