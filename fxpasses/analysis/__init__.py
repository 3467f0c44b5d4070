"""Read-only questions about graphs."""
