"""Inference of a table's layout from its column names and the structure of its rows, for `gapmed init`.

Only the role of a column is ever inferred with confidence. The meaning of a code or a hole is left to the user.
"""
