"""Simulate counterfactual curves for every posterior draw, to a measured Monte Carlo error."""
