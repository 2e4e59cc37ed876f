"""The expression of `--sql`: `reading` parses it, `rules` checks it, and `sandbox` runs it.

`shortcuts` makes its regular expressions faster, from what `patterns` finds in them.
"""
