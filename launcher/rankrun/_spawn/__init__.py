"""`rankrun.spawn`, which runs a function as a job.

The caller (caller.py) starts a launcher process (launcher_main.py), which starts the ranks (rank_main.py).
They exchange the function, the options and the results as files in a private temporary directory.
"""
