"""The compiled likelihood, with the frailty integrated out."""
