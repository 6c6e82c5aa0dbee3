"""Op recorders that only the profiler uses."""
