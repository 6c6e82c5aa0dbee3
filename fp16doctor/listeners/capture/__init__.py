"""Runs a training script as it is, finds its models, and captures its steps as a Workload."""
