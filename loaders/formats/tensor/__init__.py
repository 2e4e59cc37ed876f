"""Formats that store arrays, or documents of tokens."""

from loaders.formats.tensor import bin, datatrove, mds, megatron, npy, npz, pt, safetensors

FORMATS = tuple(
    module.FORMAT for module in (pt, npy, bin, megatron, datatrove, mds, safetensors, npz)
)
