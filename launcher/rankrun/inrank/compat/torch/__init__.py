"""Adapts torch.distributed to the job, and records its collectives."""
