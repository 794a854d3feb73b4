"""Measuring a version with the check and the score, and putting the verdict on record."""
