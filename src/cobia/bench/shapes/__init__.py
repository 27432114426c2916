"""Models whose inputs change size from call to call, beside eager PyTorch and Inductor."""
