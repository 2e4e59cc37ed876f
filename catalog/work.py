"""The code behind `Catalog`'s methods. Each name in work.pyi is imported on first use.

So a command waits for no other command's imports. `lazy_loader` serves only a package's own
modules, and would put functions such as `build` in place of the folders of those names.
"""

import ast
from importlib import import_module
from pathlib import Path
from typing import Any

_MODULES = {
    alias.name: line.module
    for line in ast.parse(Path(__file__).with_suffix(".pyi").read_bytes()).body
    if isinstance(line, ast.ImportFrom) and line.module
    for alias in line.names
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_MODULES[name]), name)
