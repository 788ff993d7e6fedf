"""The trajectory store: write-once Arrow shards behind a log of commits."""
