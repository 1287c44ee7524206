"""What a job starts from, and how it will run. Nothing here does the work."""
