"""The saved format of a fit, and its migrations."""
