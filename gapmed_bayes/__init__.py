"""Estimate how much of an exposure's effect on survival passes through recurrent events."""

import lazy_loader

# The names are listed in __init__.pyi, and imported on first use.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
