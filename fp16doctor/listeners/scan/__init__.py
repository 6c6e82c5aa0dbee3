"""Lets a script run in FP16 as it is written, checks it as `watch` does, and tapes it for the comparison with FP32."""
