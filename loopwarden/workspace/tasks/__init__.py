"""A list of tasks, each as a child run. Start reading at board.py."""
