"""Runs an unedited training script, and reports on its first steps."""
