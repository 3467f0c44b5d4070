"""What Inductor will make of a graph, worked out without generating code."""
