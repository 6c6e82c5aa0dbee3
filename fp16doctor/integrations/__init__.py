"""Applies a precision map inside the trainers of Transformers, Accelerate and Lightning."""
