"""Reverse-mode differentiation: `vjp`, and the tape that records a function's ops."""
