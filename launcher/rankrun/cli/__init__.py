"""The command line. commands.py lists the commands, and each has a module with a function of its name."""
