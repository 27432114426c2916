"""Exported programs: tuned plans and their weights in one file, for the C runtime and for Python."""
