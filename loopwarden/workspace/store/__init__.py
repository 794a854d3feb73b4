"""The snapshot store of a project: which files are the work, storing them, and writing them back."""
