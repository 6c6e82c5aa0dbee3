"""Finds the cheapest precision map that trains like FP32."""
