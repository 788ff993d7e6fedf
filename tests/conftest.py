"""Settings for every test: eight virtual CPU devices and seeded properties."""

import os

import hypothesis

os.environ["JAX_PLATFORMS"] = "cpu"
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "8")

hypothesis.settings.register_profile(
  "seeded", derandomize=True, deadline=None, database=None, max_examples=40
)
hypothesis.settings.load_profile("seeded")
