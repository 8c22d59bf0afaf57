"""One command for many hosts. A driver starts a launcher on each, and speaks for them all.

The driver runs where the user typed, which need not be a host of the job, nor reachable from one. It talks
to the launchers only through the standard streams of a carrier: ssh, srun, gcloud or the Ray carrier.
"""
