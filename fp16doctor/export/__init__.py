"""`export`: moves powers of two between a model's weights, so that it computes the same function in plain FP16.

A *fold* is a choice of one such factor for each weight. `tracer` derives equations for their exponents, `planning` and
`solver` solve them, and `exporter` proves the fold and writes it.
"""
