"""`rankrun rehearse`: a dry run of the user's script on simulated devices, for a few steps and a few ranks.

The runner starts one worker process for each sampled rank. Each worker runs the script in a sandbox and
writes a trace of its collectives and memory peaks. `results` turns the traces into the symmetry and memory
checks.
"""
