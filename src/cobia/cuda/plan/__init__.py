"""Plans for the GPU: kernel launches, their parameters, and plans made of other plans."""
