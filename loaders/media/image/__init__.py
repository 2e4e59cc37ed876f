"""`loaders.Image`: views of a picture, each cut, resized and flipped."""
