"""Dropping what eager code computes from gathered rows, and replaying its operators in backward.

Dynamo cannot trace a loop over the experts that a batch has chosen. What that loop saves comes from
rows that are gathered out of one small tensor, so it can be had again from that tensor.
"""
