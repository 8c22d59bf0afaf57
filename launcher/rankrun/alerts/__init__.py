"""Tells someone about a job: `--on-event`, `--webhook` and `--metrics-file`.

Each is a `Receiver` with a thread of its own, in the one process that speaks for the job. A launch without
these options imports nothing from here.
"""
