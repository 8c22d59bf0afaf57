"""The command line: from arguments, variables and the job file to a plan."""
