"""Carries what the ranks print to the console and to log files."""
