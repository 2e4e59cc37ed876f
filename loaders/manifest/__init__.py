"""The manifest file: `header` defines it, `file` reads it and `writer` writes it."""
