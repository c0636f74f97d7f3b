"""Readers that convert a user's file or data frame to validated follow-up data."""
