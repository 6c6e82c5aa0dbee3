"""Runs the user's code as Python would, in a worker process whose file writes are held back. Imports no torch."""
