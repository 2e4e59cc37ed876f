"""Files that cannot be read in place are read from copies of their wanted rows in the cache."""
