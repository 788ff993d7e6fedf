"""A live RL run: rollout workers, trainers and an evaluator, as processes."""
