"""A study's timings as an SVG dot plot: a row for each arm and scenario."""

import collections
from collections.abc import Mapping
import math
import statistics
from typing import Any
from xml.etree import ElementTree

_LEFT, _SPAN, _RIGHT, _TOP, _ROW = 260, 420, 260, 56, 28
_FIXED, _RESIZING, _GRID = "#57606a", "#0969da", "#d8dee4"


def draw(summary: Mapping[str, Any]) -> bytes:
  """A dot for each seed, and beside a resizing arm its speed-up."""
  rows: dict[tuple[str, str], list[float]] = collections.defaultdict(list)
  for item in summary["items"]:
    if seconds := (item["result"] or {}).get("seconds"):
      rows[item["scenario"], item["variant"]].append(seconds)
  benefits = {
    (row["scenario"], row["arm"]): row["benefit"]
    for row in summary["comparisons"]
  }
  bottom = _TOP + _ROW * len(rows)
  width, height = _LEFT + _SPAN + _RIGHT, bottom + 36
  svg = ElementTree.Element(
    "svg",
    xmlns="http://www.w3.org/2000/svg",
    viewBox=f"0 0 {width} {height}",
    width=str(width),
    style="font: 13px sans-serif",
  )

  def add(tag: str, text: str | None = None, **attributes: Any) -> None:
    named = {k.replace("_", "-"): str(v) for k, v in attributes.items()}
    ElementTree.SubElement(svg, tag, named).text = text

  add("rect", width=width, height=height, fill="white")
  title = f"Seconds for the measured updates on {', '.join(summary['devices'])}"
  add("text", title if rows else "No results", x=12, y=24, font_weight="bold")
  if not rows:
    return bytes(ElementTree.tostring(svg))
  add("text", "A dot is a seed; a bar is their geometric mean.", x=12, y=42)
  longest = max(map(max, rows.values()))
  unit = 10 ** math.floor(math.log10(longest / 2))
  tick = next(unit * n for n in (1, 2, 5) if longest / (unit * n) <= 8)
  ticks = math.ceil(longest / tick)
  scale = _SPAN / (ticks * tick)
  for n in range(ticks + 1):
    x = _LEFT + n * tick * scale
    add("line", x1=x, x2=x, y1=_TOP, y2=bottom, stroke=_GRID)
    add("text", f"{n * tick:g}", x=x, y=bottom + 18, text_anchor="middle")
  for at, (key, times) in enumerate(rows.items()):
    y, benefit = _TOP + _ROW * (at + 0.5), benefits.get(key)
    colour = _RESIZING if benefit else _FIXED
    add("text", " / ".join(key), x=_LEFT - 12, y=y + 4, text_anchor="end")
    length = statistics.geometric_mean(times) * scale
    add(
      "rect",
      x=_LEFT,
      y=y - 8,
      width=length,
      height=16,
      fill=colour,
      opacity=0.2,
    )
    for seconds in times:
      add("circle", cx=_LEFT + seconds * scale, cy=y, r=4, fill=colour)
    if benefit:
      add("text", _label(benefit), x=_LEFT + _SPAN + 16, y=y + 4, fill=colour)
  return bytes(ElementTree.tostring(svg))


def _label(benefit: Mapping[str, Any]) -> str:
  if not benefit["interval"]:
    return str(benefit["status"]).replace("_", " ")
  low, high = benefit["interval"]
  return (
    f"{benefit['status']}: {benefit['speedup']:.2f}x [{low:.2f}, {high:.2f}]"
  )
