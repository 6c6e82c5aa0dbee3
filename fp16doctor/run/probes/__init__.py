"""What runs inside the script: it takes over its models, autocast blocks and scalers, and keeps its pickles plain."""
