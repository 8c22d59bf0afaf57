"""The checks that rankrun makes before a job starts. Each takes facts about the job and returns findings."""
