"""What runs inside the watched script: hooks, wrappers and the op recorder."""
