"""Formats that store arrays, in which a row is an index into the first dimension."""

from loaders.formats.tensor import bin, npy, pt

FORMATS = (pt.FORMAT, npy.FORMAT, bin.FORMAT)
