"""The driver: one command that starts a launcher on each host, and reports on the job as a whole.

The driver runs where the user typed the command, which need not be one of the job's hosts or reachable from
them. It talks to the launchers only through the standard streams of a transport, such as ssh or srun.
"""
