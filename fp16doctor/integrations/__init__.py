"""The runtime inside Transformers, Accelerate and Lightning."""
