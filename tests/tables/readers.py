"""Shared helpers of the table tests."""

from fewshot.tables.columns import ColumnSpec
from fewshot.tables.sources import find_sources


def read_batches(uri):
    return [batch for source in find_sources(uri) for batch in source.read_batches(ColumnSpec.for_texts(None))]


def read_texts(uri):
    return [text for batch in read_batches(uri) for text in batch.texts]
