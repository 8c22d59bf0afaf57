"""Reads what the user's script imports and calls, without running it."""
