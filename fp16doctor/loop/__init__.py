"""The one layer that patches torch for a running program, and tells listeners what its training loop does."""
