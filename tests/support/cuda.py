"""Stand-ins that let the CUDA code run on the CPU. They test its logic, and no GPU."""

import io
import sys
from types import SimpleNamespace

import numpy as np
import torch
from PIL import Image

from loaders import loader


def decode_jpeg(sources, *, mode, device):
    try:
        images = [np.array(Image.open(io.BytesIO(source)).convert(mode)) for source in sources]
    except OSError as error:
        raise RuntimeError(str(error)) from error
    return [torch.from_numpy(image).permute(2, 0, 1).contiguous() for image in images]


def pretend(monkeypatch, decode_jpeg=decode_jpeg):
    """Returns the streams that get made. A copy to this device, or to pinned memory, is no copy."""
    streams = []

    def stream(device):
        event = SimpleNamespace(synchronize=lambda: None)
        streams.append(SimpleNamespace(device=torch.device("cpu"), record_event=lambda _: event))
        return streams[-1]

    def record_stream(tensor, stream):
        assert tensor.layout == torch.strided

    monkeypatch.setattr(loader, "checked_device", torch.device)
    monkeypatch.setattr(loader, "pinned_bytes", loader.reused_bytes)
    monkeypatch.setattr(torch.cuda, "Stream", stream)
    for name in "Event", "set_stream", "current_stream":
        monkeypatch.setattr(torch.cuda, name, lambda *_, **__: None)
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: tensor)
    monkeypatch.setattr(torch.Tensor, "is_pinned", lambda tensor: True)
    monkeypatch.setattr(torch.Tensor, "record_stream", record_stream)
    module = SimpleNamespace(decode_jpeg=decode_jpeg)
    monkeypatch.setitem(sys.modules, "torchcodec.decoders", module)
    return streams
