"""The ledger: a run's write-once, hash-chained account of what it trained."""
