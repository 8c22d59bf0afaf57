"""Where agents start, and how they find their coordinator."""
