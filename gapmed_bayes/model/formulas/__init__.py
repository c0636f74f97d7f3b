"""Parse formulas, and evaluate them into design matrices without running any code."""
