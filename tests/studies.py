"""The example study in a folder of its own, to edit and run commands on."""

import json

from tests import commands


class Desk:
  def __init__(self, root):
    self.path, self.folder = root / "a.json", root / "a.evidence"
    self.call("example")
    self.manifest = json.loads(self.path.read_text())

  def call(self, action, *flags, code=0):
    study = f"--study={self.path}"
    return commands.call("study", action, study, *flags, code=code)

  def edit(self, changes):
    """Sets values by dotted paths, such as `matrix.arms.0.name`."""
    for path, value in changes.items():
      *parents, last = (int(k) if k.isdigit() else k for k in path.split("."))
      place = self.manifest
      for key in parents:
        place = place[key]
      place[last] = value
    self.path.write_text(json.dumps(self.manifest))
    return self

  def certify(self, **changes):
    """Writes an attestation of all that the manifest holds, untried."""
    attestation = {
      "schema_version": 1,
      "runtime_fingerprint": self.manifest["identity"]["runtime_fingerprint"],
      "modes": [
        "colocated-serial",
        "partitioned-serial",
        "partitioned-overlap",
      ],
      "configs": self.manifest["resources"]["configs"],
      "edges": self.manifest["resources"]["edges"],
      "controller": True,
      **changes,
    }
    given = {k: v for k, v in attestation.items() if v is not None}
    self.path.with_suffix(".capabilities.json").write_text(json.dumps(given))
    return self

  def hash(self):
    return self.call("validate", "--json").json["study_hash"]
