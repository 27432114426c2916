"""Matrix products with cuBLASLt."""
