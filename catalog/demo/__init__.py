"""`catalog demo`: a made-up corpus, and a training script to run on it."""
