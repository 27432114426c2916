"""Choosing a plan: candidates, the race between them, and the stored winners."""
