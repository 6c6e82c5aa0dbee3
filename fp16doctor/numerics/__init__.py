"""CUDA's FP16 behaviour on a CPU, and equal random draws in both precisions."""
