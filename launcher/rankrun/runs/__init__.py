"""The small folder that each run leaves, and what `status`, `explain` and the HTML page make of it."""
