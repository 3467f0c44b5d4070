"""Where Dynamo's graph is cut, and how it is split there."""
