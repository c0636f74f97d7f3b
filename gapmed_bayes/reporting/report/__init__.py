"""The report: `outline` builds a document from an analysis, and `html` and `word` render it. It has no subject ids."""
