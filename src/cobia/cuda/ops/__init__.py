"""One package a family of ops: its candidates, with its kernels beside them."""
