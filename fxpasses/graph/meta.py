"""The keys that this package puts in `node.meta`."""

# On an input: if forward saves it, Inductor must not lay it out anew.
KEEP_STRIDES = "fxpasses_keep_strides"
# On a node that a plan saves: the reason, for the report. Nothing is decided by it.
WHY_SAVED = "fxpasses_why_saved"
# On a copy of the caller's tensor that is saved in its place.
PRIVATE_COPY = "fxpasses_private_copy"
# On a copy that was made while tracing, for a view that needed it: a `TracedCopy`.
TRACED_COPY = "fxpasses_copy"
# On a gathered gradient of max pooling: how many windows cover an element.
GATHERED = "fxpasses_gathered"
# On a factored gradient that is worth leaving unmultiplied.
KEEP_FACTORS = "fxpasses_keep_factors"
# On a graph's output: Inductor must not hold a dead buffer for reuse.
NO_REUSE = "fxpasses_no_reuse"
# On an input of backward: it is saved so that operators can be recomputed from it.
ANCHOR = "fxpasses_anchor"
# On a call that wraps an operator: what that operator costs in time.
WORK = "fxpasses_work"
# On a node whose result must not come from recomputed operands; see `rounding`.
SENSITIVE = "fxpasses_sensitive"
# On a node of forward that is saved packed: the encoding and the order of its dimensions.
PACKED = "fxpasses_packed"
# On the positions at which a mask is true. No two are equal.
MASK_INDICES = "fxpasses_mask_indices"
