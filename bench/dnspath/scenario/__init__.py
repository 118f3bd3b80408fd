"""Scenarios and name lists: validated, with no I/O beyond reading them."""
