"""Adapts torch-xla to the job, and records its collectives."""
