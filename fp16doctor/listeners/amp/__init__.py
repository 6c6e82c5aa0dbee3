"""`--amp`: FP16 autocast and loss scaling for a script that has neither."""
