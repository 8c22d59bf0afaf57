"""`rankrun doctor`, which tests rankrun itself by launching small jobs on this host's devices.

devices.py chooses the devices, steps.py launches the scripts in jobs/ through runner.py, and verdicts.py
judges what happened and lays out the table.
"""
