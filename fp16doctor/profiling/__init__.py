"""Runs a step in FP32 and in FP16, and measures the difference."""
