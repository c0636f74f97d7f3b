"""Convert each layout of table into rows of events and exits."""
