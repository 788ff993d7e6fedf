"""Which splits of a pool can run, and which kind of move joins two."""

import msgspec

from provender.study import schema


def placed(config: schema.Config, mode: str) -> schema.Config:
  """The devices that each role runs on. Colocated roles share theirs."""
  if mode != "colocated-serial":
    return config
  shared = config.trainer + config.rollout
  return msgspec.structs.replace(config, trainer=shared, rollout=shared)


def why_illegal(
  manifest: schema.Manifest, name: str, mode: str = "partitioned-serial"
) -> str | None:
  """The reason that a config cannot run, or None if it can."""
  config, pool = manifest.resources.config(name), manifest.resources.pool_size
  total = config.trainer + config.rollout + config.standby
  rows, ways = manifest.profile.rows, placed(config, mode).trainer
  if not config.trainer:
    return f"{config} has no trainer device"
  if not config.rollout:
    return f"{config} has no rollout device"
  if total != pool:
    return f"{config} has a total of {total} devices, but pool_size is {pool}"
  if rows % ways:
    return f"{config} trains on {ways} devices, which cannot divide {rows} rows"
  return None


def why_edge_illegal(
  manifest: schema.Manifest, edge: schema.Edge
) -> str | None:
  """The reason that one of an edge's ends cannot run, or None."""
  return why_illegal(manifest, edge.source) or why_illegal(
    manifest, edge.target
  )


def fitting_kinds(source: schema.Config, target: schema.Config) -> list[str]:
  """The kinds that an edge between two configs may have."""
  trainer = target.trainer - source.trainer
  rollout = target.rollout - source.rollout
  standby = target.standby - source.standby
  fits = {
    "rollout-only": rollout and not trainer,
    "same-shape-restore": not (trainer or rollout or standby),
    "trainer-dp": trainer and not rollout,
    "role-transfer": trainer and rollout and not standby,
    "standby-scale": standby,
  }
  return [kind for kind, fit in fits.items() if fit]


def restarts_trainer(
  edge: schema.Edge, source: schema.Config, target: schema.Config
) -> bool:
  """Whether the trainer must checkpoint, and restore on the target's mesh."""
  return source.trainer != target.trainer or edge.kind == "same-shape-restore"
