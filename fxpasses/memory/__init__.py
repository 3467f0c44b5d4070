"""The model of live bytes over a step, and the plans that it judges."""
