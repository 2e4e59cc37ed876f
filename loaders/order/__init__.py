"""Which manifest positions make up each batch: arithmetic on indices, with no shard read."""
