"""Holding and charging what a run spends."""
