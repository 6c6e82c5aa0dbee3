"""Measures whether FP16 pays on this device, with its own kernels."""
