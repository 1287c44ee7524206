"""Everything that computes. Nothing here imports Ray, MLflow or datasets."""
