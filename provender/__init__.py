"""Provender's programs: commands, learner, dashboard and studies."""
