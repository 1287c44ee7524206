"""Scoring with the reference model."""
