"""A running job: the rendezvous, one coordinator, an agent on each node, and attempts and restarts."""
