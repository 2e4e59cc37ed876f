"""The manifest file: `header` defines it, `writer` writes it, and `file` reads it."""
