"""`compile`: the tracer, the graph, its passes, the arena and replay."""
