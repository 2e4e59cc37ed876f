"""Columns in memory: their forms and types, and how rows are gathered from maps."""
