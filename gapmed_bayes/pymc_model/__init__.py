"""Conversion of a model to ordinary PyMC variables, and of a trace back to a fit."""
