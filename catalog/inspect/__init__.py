"""Count, compare and trace the rows of manifests, without reading their payload."""
