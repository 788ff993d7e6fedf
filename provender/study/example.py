"""A study that is small enough for two CPU cores."""

from provender.study import local
from provender.study import schema


def manifest() -> schema.Manifest:
  """Rollouts turn slow halfway. Should the trainer give up a device then?"""
  pins = local.pins()
  overlap: schema.Mode = "partitioned-overlap"
  return schema.Manifest(
    schema_version=1,
    mode="calibration",
    identity=schema.Identity(
      name="example",
      reward_fingerprint=pins["reward_fingerprint"],
      runtime_fingerprint=pins["runtime_fingerprint"],
    ),
    profile=schema.Profile(
      model="tiny",
      data="reverse",
      global_batch=48,
      groups_per_update=6,
      samples_per_group=8,
      rows=6,
      seq_len=104,
      learning_rate=1e-3,
      data_revision=pins["data_revision"],
    ),
    resources=schema.Resources(
      pool_size=4,
      configs=(
        schema.Config("t2r2", 2, 2),
        schema.Config("t1r3", 1, 3),
        schema.Config("t2r1", 2, 1, 1),
        schema.Config("t4r0", 4, 0),
      ),
      edges=(
        schema.Edge("t2r1", "t2r2", "rollout-only"),
        schema.Edge("t2r2", "t1r3", "role-transfer"),
      ),
      device_ids=tuple(f"cpu:{index}" for index in range(4)),
    ),
    matrix=schema.Matrix(
      arms=(
        schema.Fixed(
          name="fixed", execution_mode=overlap, max_staleness=1, config="t2r2"
        ),
        schema.Sweep(
          name="sweep",
          execution_mode=overlap,
          max_staleness=1,
          configs=("t1r3", "t2r1"),
        ),
        schema.Scheduled(
          name="scheduled",
          execution_mode=overlap,
          max_staleness=1,
          config="t2r2",
          schedule=(schema.Move(12, "t1r3"),),
        ),
        schema.Automatic(
          name="automatic",
          execution_mode=overlap,
          max_staleness=1,
          config="t2r1",
          controller=schema.Controller(wait_high=0.8),
        ),
      ),
      scenarios=("phased",),
      seeds=(0, 1, 2),
    ),
    work=schema.Work(
      updates=28, phases=(schema.Phase(12, 4), schema.Phase(16, 6, 0.1))
    ),
    evaluation=schema.Evaluation(
      min_reward=0.05, max_reward_drop=0.02, min_speedup=1.05, method="paired-t"
    ),
    timing=schema.Timing(
      warmup_updates=4,
      measured_updates=24,
      timeout_s=300.0,
      estimated_startup_s=13.0,
      estimated_update_s=0.06,
      estimated_resize_s=6.0,
    ),
  )
