"""Read-only questions about graphs, and the one builder of nodes."""
