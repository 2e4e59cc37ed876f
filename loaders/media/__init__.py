"""From encoded bytes to images."""
