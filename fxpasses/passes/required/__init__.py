"""The passes that a compiled graph needs to be right, which `passes=` cannot leave out."""
