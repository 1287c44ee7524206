"""MLflow, lineage, health, the report and publishing."""
