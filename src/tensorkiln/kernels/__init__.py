"""From fused groups of nodes to the loop IR."""
