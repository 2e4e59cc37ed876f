"""From the locations of samples to their columns."""
