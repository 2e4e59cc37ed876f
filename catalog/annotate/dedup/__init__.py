"""`catalog dedup`: groups of near-duplicates, within and across datasets."""
