"""Prior distributions, and the joint prior of a model's parameters."""
