"""The checks that rankrun makes before a job starts. Each takes facts about the job and returns findings.

PYTEST_DONT_REWRITE keeps pytest from warning when a plug-in's package was imported before it started.
"""
