"""The HTML that notebooks show. Styles are inline, and suit dark themes too."""

from collections.abc import Mapping, Sequence
import html
import time
from typing import TYPE_CHECKING

if TYPE_CHECKING:
  from lineage import context as context_lib

_MOST_NAMES = 8
_MOST_EVENTS = 20
_MOST_CHARACTERS = 300


def card(title: str, facts: Mapping[str, object], picture: str = "") -> str:
  """A titled list of facts, without those that are None.

  Args:
    title: Text.
    facts: Text too, by their names.
    picture: HTML, to go below them.
  """
  cells = "".join(
    f'<div style="opacity:.65">{text(name)}</div><div>{text(value)}</div>'
    for name, value in facts.items()
    if value is not None
  )
  return (
    '<div style="font:13px/1.5 system-ui,sans-serif;max-width:880px;'
    "margin:4px 0;padding:10px 14px;border:1px solid #8885;border-radius:6px;"
    f'overflow-wrap:anywhere"><b>{text(title)}</b>'
    '<div style="display:grid;grid-template-columns:fit-content(40%) 1fr;'
    f'gap:0 16px;margin-top:4px">{cells}</div>{picture}</div>'
  )


def text(value: object) -> str:
  """Any value as escaped text, cut to a length that a page can show."""
  plain = str(value)
  if len(plain) > _MOST_CHARACTERS:
    plain = plain[:_MOST_CHARACTERS] + "…"
  # Notebooks typeset what lies between two dollar signs in one element.
  return html.escape(plain).replace("$", "<span>$</span>")


def names(values: Sequence[object]) -> str | None:
  """The first few, and a count of the rest; None if there are none."""
  shown, rest = map(str, values[:_MOST_NAMES]), len(values) - _MOST_NAMES
  return ", ".join(shown) + (f" and {rest:,} more" if rest > 0 else "") or None


def context(node: "context_lib.LineageContext") -> str:
  """A context, with its parents and its latest events."""
  skipped = max(len(node.events) - _MOST_EVENTS, 0)
  facts = {
    "task": node.task_name or None,
    "parents": names(node.parent_tracking_ids),
    "earlier events": skipped or None,
  }
  for number, event in enumerate(node.events[skipped:], skipped + 1):
    when = time.strftime("%F %T UTC", time.gmtime(event.timestamp_s))
    details = ", ".join(f"{k}={v}" for k, v in event.attributes.items())
    parts = [when, event.component, event.operation, details]
    facts[f"event {number}"] = " · ".join(filter(None, parts))
  return card(f"Lineage of {node.tracking_id}", facts)
