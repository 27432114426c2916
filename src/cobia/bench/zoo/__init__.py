"""Whole models through `torch.compile`: cobia's backend beside Inductor."""
