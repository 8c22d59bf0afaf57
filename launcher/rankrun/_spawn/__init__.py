"""`rankrun.spawn`: a function run as a job. Caller, launcher and ranks share a private temporary folder."""
