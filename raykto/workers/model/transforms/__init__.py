"""Changes to the forward passes of a model. `stack` lists them in order."""
