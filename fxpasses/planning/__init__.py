"""Choosing what a segment saves, and which of its options each segment of a step takes."""
