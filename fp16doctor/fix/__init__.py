"""Finds and proves a patch to the user's source. Only `probes` and `runs` import torch."""
