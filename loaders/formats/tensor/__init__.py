"""Formats that store arrays, in which a row is an index into the first dimension."""
