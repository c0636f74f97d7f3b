"""The model specification, and its design and priors on one data set."""
