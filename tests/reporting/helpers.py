"""A blank image, for tests that render a document without its figures."""

import io

import PIL.Image

from gapmed_bayes.reporting.report.document import Image

PIL.Image.new("L", (1, 1)).save(_png := io.BytesIO(), "png")
BLANK_IMAGE = Image(_png.getvalue(), 1.0)
