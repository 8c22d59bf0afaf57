"""Watches the running ranks. Each agent has a collector, and the coordinator polls them all."""
