"""The interface for R. In R, `source(reticulate::import("gapmed_bayes.r")$SCRIPT)` defines `gm`."""

from pathlib import Path

SCRIPT = str(Path(__file__).with_name("interface.R"))
