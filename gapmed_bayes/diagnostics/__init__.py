"""Diagnostics of a fit, model comparison and sensitivity analyses."""
