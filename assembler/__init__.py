"""Turns a store into device-sharded microbatches, with lineage."""
