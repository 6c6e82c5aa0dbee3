"""Runs one step again from a snapshot: the checked FP32 reference, and runs under a map."""
