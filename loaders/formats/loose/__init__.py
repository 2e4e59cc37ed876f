"""Formats whose shard is a folder, with files for each row."""

from loaders.formats.loose import images

FORMATS = (images.FORMAT,)
