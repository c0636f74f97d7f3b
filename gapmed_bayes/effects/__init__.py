"""Requests for effects, their estimands and their summaries."""
