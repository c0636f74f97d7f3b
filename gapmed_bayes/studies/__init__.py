"""Simulation studies: many trials from a known data-generating process, each fitted by several models."""
