"""The network's shape, and what a training step of it costs. Pure functions of numbers."""

FEATURES, HIDDEN, LATENT, STEPS = 3, 128, 64, 8
TRUE_EDGE_WEIGHT = 2.0  # in the loss
_LAYER = HIDDEN * LATENT  # multiplications of one row by one 64-by-128 block of weights


def training_flops(nodes: int, edges: int, tuned: bool = True) -> int:
    """In matrix products, forward and backward, with a multiplication and an addition counted as two."""
    if tuned:
        # Blocks before the steps (encoders, and hoisted terms), then in each.
        node_blocks, edge_blocks = 1 + 2 + 3 + STEPS * (3 + 1 + 2), 1 + 1 + STEPS * (1 + 1)
    else:
        node_blocks, edge_blocks = 1 + STEPS * (6 + 1), 2 + 1 + STEPS * (4 + 1)
    layers = 3 * _LAYER * (nodes * node_blocks + edges * edge_blocks)
    coordinates = 2 * nodes * FEATURES * HIDDEN  # they need no gradient
    logits = (2 if tuned else 3) * STEPS * edges * LATENT  # the tuned backward pass fuses one product into a gather
    return 2 * (layers + coordinates + logits)


def kept_numbers(nodes: int, edges: int) -> int:
    """What the tuned network holds for the backward pass, unless it recomputes."""
    return (STEPS + 1) * (edges * (HIDDEN + LATENT) + nodes * (HIDDEN + 3 * LATENT))
