"""Inference: posterior draws from a model design and data."""
