"""Sees what modules and ops do while a step runs."""
