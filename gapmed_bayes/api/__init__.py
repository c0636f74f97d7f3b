"""The public classes and functions. They delegate computation to the lower layers."""
