"""Joins a trainer's processes, and lays their devices out as a mesh."""

from collections.abc import Iterator
import contextlib
import ctypes
import logging
import math
import os
import re
import signal
from typing import Any

import jax
from jax.experimental import multihost_utils
import numpy as np

from lineage import errors
from provender.learner import settings

_log = logging.getLogger(__name__)

_PEER_TIMEOUT_S = 12
_LOOPBACK = re.compile(r"(localhost|127(\.\d+){3}|\[::1\]):\d+")
_PEER_ERROR = re.compile("gloo|nccl|UNAVAILABLE|DEADLINE_EXCEEDED", re.I)
# Below this many entries, gathering an array costs more than a copy of it.
_SHARD_FROM = 1 << 20


@contextlib.contextmanager
def joined(cluster: settings.Cluster, rows: int) -> Iterator[None]:
  """Waits for the peers, if any. Losing one ends the process with exit 3."""
  cluster.check_fits(rows)
  wanted = cluster.detect_cluster or cluster.coordinator_address
  if wanted and not jax.distributed.is_initialized():
    _initialize(cluster)
  try:
    yield
    any_process(False)  # At exit, peers wait only briefly for each other.
  except (jax.errors.JaxRuntimeError, ValueError) as error:
    ours = isinstance(error, errors.ProvenderError)
    if ours or jax.process_count() == 1 or not _PEER_ERROR.search(str(error)):
      raise
    raise errors.RetryableError(
      f"lost a peer; run the same command again: {str(error)[:300]}"
    ) from error


def any_process(*flags: bool) -> list[bool]:
  """For each flag, whether it is set anywhere. All processes must call it."""
  if jax.process_count() == 1:
    return list(flags)
  return list(multihost_utils.process_allgather(np.array(flags)).any(axis=0))


def make_mesh(cluster: settings.Cluster, rows: int) -> jax.sharding.Mesh:
  """A `(data, model)` mesh with equally many devices from each process."""
  processes, local = jax.process_count(), jax.local_device_count()
  cluster.check_fits(rows, processes)
  sizes = cluster.mesh
  if sizes is None:
    each = max(n for n in range(1, local + 1) if rows % (n * processes) == 0)
    sizes = {"data": each * processes}
    if each < local:
      _log.warning(
        "%d of %d devices stay idle, since they cannot divide rows=%d",
        (local - each) * processes,
        local * processes,
        rows,
      )
  shape = tuple(sizes.get(axis, 1) for axis in settings.MESH_AXES)
  each = math.prod(shape) // processes
  if each > local:
    raise errors.InputError(
      f"the mesh needs {each} devices in each process, and JAX sees {local}; "
      f"give a smaller mesh, or on a CPU set JAX_NUM_CPU_DEVICES={each}"
    )
  devices = [d for p in range(processes) for d in jax.local_devices(p)[:each]]
  return jax.sharding.Mesh(np.reshape(devices, shape), settings.MESH_AXES)


def batch_sharding(mesh: jax.sharding.Mesh) -> jax.NamedSharding:
  """Rows go over `data`, and are repeated over `model`."""
  return jax.NamedSharding(mesh, jax.P("data"))


def shardings(arrays: Any, mesh: jax.sharding.Mesh) -> Any:
  """A sharding for each array of a model's state.

  A matrix is split over `model` by columns, and if it is large, over `data` by
  rows, wherever the sizes divide.
  """

  def choose(array: Any) -> jax.NamedSharding:
    spec: list[str | None] = [None] * array.ndim
    if array.ndim > 1 and array.shape[-1] % mesh.shape["model"] == 0:
      spec[-1] = "model"
    if array.size >= _SHARD_FROM and array.shape[-2] % mesh.shape["data"] == 0:
      spec[-2] = "data"
    return jax.NamedSharding(mesh, jax.P(*spec))

  return jax.tree.map(choose, arrays)


def shard(arrays: Any, mesh: jax.sharding.Mesh) -> Any:
  """Places a pytree of NumPy arrays, which all processes have alike."""
  return jax.tree.map(
    lambda x, at: jax.make_array_from_callback(x.shape, at, x.__getitem__),
    arrays,
    shardings(arrays, mesh),
  )


def to_host(array: Any) -> np.ndarray[Any, Any]:
  """A whole array in NumPy. All processes must call it."""
  if not getattr(array, "is_fully_addressable", True):
    array = multihost_utils.process_allgather(array, tiled=True)
  return np.asarray(array)


def _initialize(cluster: settings.Cluster) -> None:
  address = cluster.coordinator_address
  # XLA aborts the process when it loses a peer, and JAX has no hook for that.
  # Python's own handlers only set a flag, which an abort does not wait for.
  ctypes.CDLL(None).signal(signal.SIGABRT, _exit_on_abort)
  on_sigterm = signal.getsignal(signal.SIGTERM)
  try:
    jax.distributed.initialize(
      address,
      cluster.num_processes,
      cluster.process_id,
      cluster_detection_method=None if cluster.detect_cluster else "deactivate",
      coordinator_bind_address=(
        address if _LOOPBACK.fullmatch(address or "") else None
      ),
      heartbeat_timeout_seconds=_PEER_TIMEOUT_S,
      shutdown_timeout_seconds=_PEER_TIMEOUT_S,
    )
  except ValueError as error:
    raise errors.InputError(
      f"JAX found no cluster ({error}); give coordinator_address, "
      "num_processes and process_id"
    ) from error
  except jax.errors.JaxRuntimeError as error:
    raise errors.RetryableError(f"cannot join the peers: {error}") from error
  signal.signal(signal.SIGTERM, on_sigterm)  # JAX took it over.


@ctypes.CFUNCTYPE(None, ctypes.c_int)
def _exit_on_abort(_: int) -> None:
  os.write(
    2,
    b"provender: JAX aborted, as it does when it has lost a peer; run the "
    b"same command again to resume\n",
  )
  os._exit(3)
