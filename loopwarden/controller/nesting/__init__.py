"""Runs that are started from other runs."""
