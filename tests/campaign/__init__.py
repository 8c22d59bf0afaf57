"""Seeded campaigns of faulty runs, of healthy runs and of damaged input."""
