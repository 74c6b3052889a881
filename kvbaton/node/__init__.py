"""What a node's two duties share: the tick and the metrics. No I/O, clock or torch."""
