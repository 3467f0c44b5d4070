"""Choosing the stretches of a graph that run in tiles, their axes and the tiles' length."""
