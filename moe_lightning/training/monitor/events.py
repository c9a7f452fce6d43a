"""Writes TensorBoard's events, each tag with its description. torch's own methods cannot attach one."""

from collections.abc import Mapping
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from lightning.pytorch.loggers import TensorBoardLogger
from tensorboard.compat.proto.summary_pb2 import (
    DATA_CLASS_BLOB_SEQUENCE,
    DATA_CLASS_SCALAR,
    DATA_CLASS_TENSOR,
    Summary,
)
from tensorboard.plugins.histogram import metadata as histogram_metadata
from tensorboard.plugins.image import metadata as image_metadata
from tensorboard.plugins.scalar import metadata as scalar_metadata
from tensorboard.plugins.text import metadata as text_metadata
from torch import Tensor
from torch.utils.tensorboard import summary as summaries

from moe_lightning.training.lightning import compat
from moe_lightning.training.monitor.tags import description_of
from moe_lightning.training.monitor.verbatim import verbatim

# By file writer, the tags whose description is in its file. TensorBoard reads only a tag's first.
_DESCRIBED: WeakKeyDictionary[Any, set[str]] = WeakKeyDictionary()


class EventWriter:
    """Writes into a TensorBoard logger's file. Only the first process may make one."""

    def __init__(self, logger: TensorBoardLogger) -> None:
        self.summary_writer = logger.experiment
        self._file = compat.event_file_of(logger)
        self._prefix = compat.metric_prefix(logger)
        self._described = _DESCRIBED.setdefault(self._file, set())

    def add_scalars(self, scalars: Mapping[str, float], step: int) -> None:
        """One event holds all the numbers. With one for each, a card would idle for milliseconds."""
        values = [Summary.Value(tag=self._prefix + tag, simple_value=each) for tag, each in scalars.items()]
        self._add(dict(zip(scalars, values, strict=True)), step)

    def add_text(self, tag: str, text: str, step: int) -> None:
        self._add({tag: summaries.text(tag, verbatim(text)).value[0]}, step)

    def add_picture(self, tag: str, picture: np.ndarray, step: int) -> None:
        """`picture` is [height, width, 3]."""
        self._add({tag: summaries.image(tag, picture, dataformats="HWC").value[0]}, step)

    def add_usage_histogram(self, tag: str, counts: Tensor, step: int) -> None:
        """One bucket for each expert, centred on its index.

        TensorBoard drops the empty buckets at either end, and stretches the outermost of the rest to `min`
        and `max`. So these must be the edges of the experts in use, or dead experts would look busy.
        """
        index = torch.arange(len(counts), dtype=counts.dtype, device="cpu")
        used = index[counts > 0].tolist() or index.tolist()
        histogram = summaries.histogram_raw(
            tag,
            min=used[0] - 0.5,
            max=used[-1] + 0.5,
            num=float(counts.sum()),
            sum=float(counts @ index),
            sum_squares=float(counts @ index**2),
            bucket_limits=(index + 0.5).tolist(),
            bucket_counts=counts.tolist(),
        )
        self._add({tag: histogram.value[0]}, step)

    def _add(self, values: Mapping[str, Any], step: int) -> None:
        for tag in values.keys() - self._described:
            _describe(values[tag], description_of(tag))
            self._described.add(tag)
        self._file.add_summary(Summary(value=list(values.values())), step)


def _describe(value: Any, description: str) -> None:
    """TensorBoard's default reader drops a description that comes without a plugin and a data class."""
    if value.HasField("simple_value"):
        metadata = scalar_metadata.create_summary_metadata(None, description)
        metadata.data_class = DATA_CLASS_SCALAR
    elif value.HasField("histo"):
        metadata = histogram_metadata.create_summary_metadata(None, description)
        metadata.data_class = DATA_CLASS_TENSOR
    elif value.HasField("image"):
        metadata = image_metadata.create_summary_metadata(None, description, converted_to_tensor=True)
        metadata.data_class = DATA_CLASS_BLOB_SEQUENCE
    else:
        metadata = text_metadata.create_summary_metadata(None, description)
    value.metadata.CopyFrom(metadata)
