"""Copies sequences from mapped shards into a microbatch, checking each."""
