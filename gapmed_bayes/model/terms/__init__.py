"""The terms whose sum is a log hazard. Each implements `term.Term`."""
