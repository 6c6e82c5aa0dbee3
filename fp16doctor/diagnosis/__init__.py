"""The rule engine: Profile → Report. It never runs the model."""
