"""The symmetry check across hosts: each agent describes its own, and the coordinator compares."""
