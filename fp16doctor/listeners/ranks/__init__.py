"""Follows a script that runs as several processes, and makes one result of theirs."""
