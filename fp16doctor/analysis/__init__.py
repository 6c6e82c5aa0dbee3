"""Turns recorded facts into causes, for scan, watch, catch and tune alike. It runs no model and needs no torch."""
