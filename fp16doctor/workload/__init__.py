"""From a model file, a class or a hub name to the functions that make up a training step."""
