"""Small folders that Megatron, datatrove and mosaicml-streaming wrote. `make.py` makes them."""

import json
import shutil
import zlib
from decimal import Decimal
from pathlib import Path

from PIL import Image


def copy_of(name, target="data"):
    return shutil.copytree(Path(__file__).parent / name, Path(target))


def rows_in(name):
    """What the folder's own reader gave."""
    return json.loads((Path(__file__).parent / f"{name}.json").read_text())


def comparable(value):
    """The value in JSON's types."""
    if isinstance(value, dict):
        return {name: comparable(item) for name, item in value.items()}
    if isinstance(value, list):
        return list(map(comparable, value))
    if isinstance(value, Image.Image):
        return f"{value.size} {zlib.crc32(value.convert('RGB').tobytes())}"
    if isinstance(value, bytes | Decimal):
        return repr(value)
    return value.tolist() if hasattr(value, "tolist") else value
