"""Starting, signalling and reaping processes on one host."""
