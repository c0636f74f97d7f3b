"""The compiled path simulator, and the data sets that it generates."""
