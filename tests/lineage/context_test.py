"""Lineage contexts."""

import dataclasses
import json

import pytest

import lineage


def context(name, task=""):
  return lineage.LineageContext(tracking_id=name, task_name=task)


def merge(*contexts):
  return lineage.LineageContext.merge("b", contexts, "c", "pack", {"rows": 2})


def test_a_merge_has_its_inputs_as_parents_once_each_and_one_event():
  first = context("y")
  first.parent_tracking_ids.append("grandparent")
  first.add_event("worker", "rollout")
  child = merge(first, None, context(""), context("x"), first)
  assert (child.tracking_id, child.parent_tracking_ids) == ("b", ["y", "x"])
  [event] = child.events
  assert (event.component, event.operation) == ("c", "pack")
  assert event.attributes == {"rows": 2}


def test_a_merge_keeps_a_task_only_if_all_agree():
  assert merge(context("x", "t"), None, context("y", "t")).task_name == "t"
  assert merge(context("x", "t"), context("y", "u")).task_name == ""
  assert merge(context("x", "t"), context("y")).task_name == ""
  assert merge().task_name == ""


def test_an_event_owns_its_attributes():
  attributes = {"n": 1}
  event = context("x").add_event("c", "o", attributes)
  attributes["n"] = 2
  assert event.attributes == {"n": 1}


def test_a_context_survives_json_and_another_librarys_class():
  child = merge(context("x", "t"))
  fields = json.loads(json.dumps(child.to_dict()))
  foreign = dataclasses.make_dataclass("Foreign", fields)(**fields)
  for form in (child, fields, foreign):
    assert lineage.LineageContext.coerce(form) == child


@pytest.mark.parametrize(
  "fields",
  [
    "x",
    {},
    {"tracking_id": 1},
    {"tracking_id": "x", "colour": "red"},
    {"tracking_id": "x", "parent_tracking_ids": "y"},
    {"tracking_id": "x", "parent_tracking_ids": [1]},
    {"tracking_id": "x", "events": [{"component": "c"}]},
  ],
)
def test_a_malformed_context_is_bad_input(fields):
  with pytest.raises(lineage.InputError, match="lineage"):
    lineage.LineageContext.coerce(fields)
