"""What a run came to, in words: its summary, what to type next, its steps and its report."""
