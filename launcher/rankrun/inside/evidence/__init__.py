"""What a process gathers for the watch: a ledger of its collectives, and on request what it waits for."""
