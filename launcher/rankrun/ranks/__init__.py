"""Starts, signals and reaps the ranks of one node, and relays their output."""
