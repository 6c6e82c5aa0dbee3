"""Follows a script that runs as several processes, and merges their results."""
