"""From planned steps to batches in the training loop: making, workers, devices and bad rows."""
