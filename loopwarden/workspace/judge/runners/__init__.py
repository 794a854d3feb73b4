"""Getting each test's result from the test runners. Start reading at reports.py."""
