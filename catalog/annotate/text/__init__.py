"""Measures of many texts at once, in Arrow and numpy."""
