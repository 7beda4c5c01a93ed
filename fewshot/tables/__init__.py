"""Readers and writers of users' tables. `read_source_rows` yields examples, and `Source.read_batches` full rows."""
