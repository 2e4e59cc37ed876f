"""Formats that store lines of text."""

from loaders.formats.text import csv, jsonl, plain, tsv

FORMATS = (jsonl.FORMAT, tsv.FORMAT, csv.FORMAT, plain.FORMAT)
