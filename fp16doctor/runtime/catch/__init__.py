"""Watches a training run, and moves the part at fault to FP32."""
