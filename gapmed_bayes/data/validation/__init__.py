"""Validate rows, and apply the user's rules for ties, episodes and labels."""
