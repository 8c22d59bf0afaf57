"""The reachability check: the mesh test between agents, and the framework's trial collective."""
