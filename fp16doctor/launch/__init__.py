"""Starts the user's code as Python would, in a process where it can do no harm. Nothing here imports torch."""
