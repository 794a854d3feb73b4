"""A run's private copy of the project, and the hand-over from it. Start reading at copy.py."""
