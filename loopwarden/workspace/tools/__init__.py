"""The tools that the built-in agent gets for a workspace."""
