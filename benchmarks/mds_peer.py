"""mosaicml-streaming, imported without the libraries that only its ready-made datasets use."""

import sys
from unittest import mock

_ABSENT = (
    *("torchvision.datasets", "torchvision.transforms.functional"),
    *("transformers.feature_extraction_utils", "transformers.tokenization_utils_base"),
    "transformers.models.auto.tokenization_auto",
)
sys.modules.update({name: mock.MagicMock(VisionDataset=type("Absent", (), {})) for name in _ABSENT})

from streaming import MDSWriter, StreamingDataset  # noqa: E402
from streaming.base.util import merge_index  # noqa: E402

__all__ = ["MDSWriter", "StreamingDataset", "merge_index"]
