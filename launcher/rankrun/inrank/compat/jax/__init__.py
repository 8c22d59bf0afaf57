"""Adapts JAX to the job, and records its collectives."""
