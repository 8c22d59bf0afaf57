"""Turns the command line, environment variables and the job file into a plan. Nothing here prints."""
