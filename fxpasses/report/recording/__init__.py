"""Watching a pipeline, and making the records of a report. Compiling never depends on it."""
