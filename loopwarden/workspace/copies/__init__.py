"""Where a worker works, and how its result reaches the user. Start reading at copy.py."""
