"""`export`: moves powers of two between a model's weights, so that it computes the same function in plain FP16."""
