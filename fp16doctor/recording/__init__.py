"""Hooks and dispatch modes that report what a step does, as typed facts. They judge nothing."""
