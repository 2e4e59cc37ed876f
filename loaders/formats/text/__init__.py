"""Formats that store lines of text."""

from loaders.formats.text import csv, jsonl, tsv

FORMATS = (jsonl.FORMAT, tsv.FORMAT, csv.FORMAT)
