"""The carrier for a Ray cluster: what `srun` is to SLURM. It is the only part of rankrun that imports ray."""
