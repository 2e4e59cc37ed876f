"""Formats that store lines of text."""
