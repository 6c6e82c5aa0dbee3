"""Runs an unedited training script with a precision map in force."""
