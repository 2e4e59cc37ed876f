"""Spare a process of ours the imports that it has no use for."""

import sys


class _NoPandas:
    def find_spec(self, name: str, path: object, target: object = None) -> None:
        # These ask whether pandas is installed, and fail if asking raises. They take longer anyway.
        if name == "pandas" and not {"torch", "transformers"} & sys.modules.keys():
            raise ModuleNotFoundError("This command does without pandas.", name=name)


def without_pandas() -> None:
    """pyarrow and DuckDB import pandas wherever they find it, which takes 0.4 s."""
    sys.meta_path.insert(0, _NoPandas())
