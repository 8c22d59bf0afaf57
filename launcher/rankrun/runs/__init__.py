"""Run directories, and what `rankrun status`, `rankrun explain` and the HTML page show of them."""
