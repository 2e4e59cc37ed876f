"""What both sides import. It must cost next to nothing, since starts are timed."""

import os
import sys
import tempfile
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from types import ModuleType
from typing import Any

HOME = Path(os.environ.get("SHARDCAT_BENCH_DIR") or Path(tempfile.gettempdir(), "shardcat-bench"))
RESUMED_AT = 1000
ONE_BATCH = {"SHARDCAT_BENCH_ONE_BATCH": "1"}


def script(variable: str, stand_ins: dict[str, dict[str, Any]]) -> Any:
    """Another project's script. `stand_ins` are the modules of that project which it imports."""
    for name, members in stand_ins.items():
        vars(sys.modules.setdefault(name, ModuleType(name))).update(members)
    first, _, rest = Path(os.environ[variable]).read_text().partition("\n")
    module = sys.modules[variable] = ModuleType(variable)
    exec(rest if first.endswith(".py") else f"{first}\n{rest}", vars(module))
    return module


def forever(batches: Iterable[Any]) -> Iterator[Any]:
    while True:
        yield from batches


def resumed(loader: Any) -> Iterator[Any]:
    """From the step `RESUMED_AT` on. A loader that has no state must go through those before."""
    if not hasattr(loader, "state_dict"):
        return islice(forever(loader), RESUMED_AT, None)
    loader.load_state_dict(loader.state_dict() | {"step": RESUMED_AT})
    return forever(loader)
