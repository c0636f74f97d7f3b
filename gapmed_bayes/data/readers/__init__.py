"""Read files and data frames into tables of typed columns."""
