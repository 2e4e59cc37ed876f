"""RLAIF-V's and Muffin's datasets: preference pairs from Parquet, and mixtures of TSV sources."""

from catalog.workloads.preference.pairs import RLAIFVDataset, bytes_to_PIL_image
from catalog.workloads.preference.sources import (
    MultiDataSourceDataset,
    SingleDataSourceDataset,
    register_data_processor,
)

__all__ = [
    "MultiDataSourceDataset",
    "RLAIFVDataset",
    "SingleDataSourceDataset",
    "bytes_to_PIL_image",
    "register_data_processor",
]
