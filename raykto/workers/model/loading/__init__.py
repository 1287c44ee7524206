"""Finding, describing and loading a model."""
