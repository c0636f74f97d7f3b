"""The `gapmed` command and its analysis files."""

from gapmed_bayes.cli.app import main

__all__ = ["main"]
