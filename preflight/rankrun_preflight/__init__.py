"""The checks that rankrun makes before a job starts: facts in, findings out."""
