"""CUDA's FP16 behaviour on a CPU."""
