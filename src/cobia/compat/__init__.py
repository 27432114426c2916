"""Replacements for functions that other libraries have dropped."""
