"""Decides which trajectories each step holds, from the index alone."""
