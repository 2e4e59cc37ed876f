"""Formats whose shard is a folder, with files for each row."""

from loaders.formats.loose import described, paired, single

FORMATS = (*single.FORMATS, paired.FORMAT, described.FORMAT)
