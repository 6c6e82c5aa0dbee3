"""Enforces a precision map in a training loop, scales the loss and catches faults."""
