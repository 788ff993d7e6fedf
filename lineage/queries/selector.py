"""Names a set of trajectories, for blame and rewind."""

from collections.abc import Sequence
import dataclasses
import functools
import os
import re

import pyarrow as pa
import pyarrow.compute as pc

from lineage import errors
from lineage.ledger import attempts
from lineage.ledger import steps
from lineage.queries import evidence as evidence_lib

Names = str | Sequence[str] | None

_COLUMN_OF = {
  "worker": "worker",
  "trajectory": "id",
  "prompt": "prompt_id",
  "source": "source",
}
_QUARANTINE_FIELD_OF = {
  "worker": "workers",
  "prompt_id": "prompts",
  "source": "sources",
}
_WHERE_COLUMNS = [
  *steps.LABELS.names,
  "policy",
  "task_name",
  "tokens",
  "sampled_tokens",
  "retokenized",
  "metadata",
]


@dataclasses.dataclass(frozen=True)
class Match:
  """What a selector found.

  Attributes:
    text: The selector, for people to read.
    values: By column, the values that a trajectory must have one of.
    ids: The known trajectories that do.
    known: How many trajectories were searched.
  """

  text: str
  values: dict[str, pa.Array]
  ids: pa.Array
  known: int

  def mask(self, table: pa.Table) -> pa.ChunkedArray:
    """Which rows of a table with the columns of `values` are selected."""
    return _mask(table, self.values)

  def quarantine(self, from_step: int) -> attempts.Quarantine:
    """Shuts these out: by a lone name if it can, so later arrivals are too."""
    column, *others = self.values
    names = {}
    if not others and column != "id":
      names[_QUARANTINE_FIELD_OF[column]] = self.values[column].to_pylist()
    # The same files, ingested from another folder, make the same store.
    if not names or column == "source":
      names["trajectories"] = self.ids.to_pylist()
    return attempts.Quarantine(
      self.text, from_step=from_step, stored=self.known, **names
    )


def match(
  evidence: evidence_lib.Evidence, where: str | None = None, **names: Names
) -> Match:
  """Finds the trajectories that meet every given condition.

  Args:
    evidence: The run.
    where: A DuckDB condition on the store's index.
    **names: `worker`, `trajectory`, `prompt` or `source`: one name or several.

  Raises:
    InputError: A name, or the whole selector, matches nothing.
  """
  given = {
    kind: [value] if isinstance(value, str) else list(value)
    for kind, value in names.items()
    if value
  }
  if not given and not where:
    raise errors.InputError(
      "name the suspect with worker, trajectory, prompt, source or where"
    )
  words = set(re.findall(r"\w+", (where or "").lower()))
  columns = [_COLUMN_OF[kind] for kind in given]
  table = evidence.catalog(columns + [c for c in _WHERE_COLUMNS if c in words])
  values = {
    column: _resolve(kind, given[kind], table[column])
    for kind, column in zip(given, columns, strict=True)
  }
  text = [f"{kind}={','.join(names)}" for kind, names in given.items()]
  chosen = table.filter(_mask(table, values)) if values else table
  ids = chosen["id"].combine_chunks()
  if where:
    ids = _where(chosen, where)
    values = {"id": ids}
    text.append(where)
  if not len(ids):
    raise errors.InputError(f"no trajectory matches {' and '.join(text)}")
  return Match(" and ".join(text), values, ids, len(table))


def _mask(table: pa.Table, values: dict[str, pa.Array]) -> pa.ChunkedArray:
  masks = (pc.is_in(table[name], wanted) for name, wanted in values.items())
  return functools.reduce(pc.and_, masks)


def _resolve(kind: str, names: list[str], column: pa.ChunkedArray) -> pa.Array:
  """The names as the store spells them."""
  if kind in ("worker", "source"):
    known = sorted(pc.unique(column).drop_null().to_pylist())
    hint = f"; it has {', '.join(known[:20]) or 'none'}"
  else:
    wanted = pc.is_in(column, pa.array(names, pa.string()))
    known, hint = column.filter(wanted).to_pylist(), ""
  present, resolved = set(known), []
  for name in names:
    found = [name]
    if name not in present and kind == "worker":
      found = name.split(",")
    elif name not in present and kind == "source":
      path = os.path.abspath(name)
      found = [f for f in known if f == path or f.endswith(f"/{name}")] or found
    if absent := [value for value in found if value not in present]:
      raise errors.InputError(f"the store has no {kind} {absent[0]!r}{hint}")
    resolved += found
  return pa.array(sorted(set(resolved)), pa.string())


def _where(table: pa.Table, condition: str) -> pa.Array:
  import duckdb

  # One expression, which can read no file and run no other statement.
  with duckdb.connect(config={"enable_external_access": False}) as database:
    try:
      rows = database.from_arrow(table).filter(duckdb.SQLExpression(condition))
      return rows.select("id").to_arrow_table()["id"].combine_chunks()
    except duckdb.Error as error:
      raise errors.InputError(
        f"cannot use {condition!r}: {str(error).splitlines()[0]} The columns "
        f"are {', '.join(_WHERE_COLUMNS)}"
      ) from None
