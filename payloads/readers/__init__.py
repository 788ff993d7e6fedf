"""One small reader for each layout of rollout record."""
