"""These run inside a check, where they have its runner report each test. reports.py sets them up."""
