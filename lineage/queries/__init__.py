"""Questions to a run's ledger: trace, blame, diff and export."""
