"""Keeps track of the running ranks. Each agent has a lookout, and the coordinator calls the rounds."""
