"""The `scan` command's driver."""
