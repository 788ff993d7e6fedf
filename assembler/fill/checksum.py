"""XXH64 for kernels, which cannot call the `xxhash` package as writers do."""

import numba
import numpy as np
import pyarrow as pa

from assembler.fill import memory
from payloads import fields

_U64 = np.uint64
_P1 = _U64(0x9E3779B185EBCA87)
_P2 = _U64(0xC2B2AE3D27D4EB4F)
_P3 = _U64(0x165667B19E3779F9)
_P4 = _U64(0x85EBCA77C2B2AE63)
_P5 = _U64(0x27D4EB2F165667C5)


@numba.njit(cache=True, nogil=True)
def _rotate(value: _U64, bits: int) -> _U64:
  return (value << _U64(bits)) | (value >> _U64(64 - bits))


@numba.njit(cache=True, nogil=True)
def _round(lane: _U64, word: _U64) -> _U64:
  rotated: _U64 = _rotate(lane + word * _P2, 31)
  return rotated * _P1


@numba.njit(cache=True, nogil=True)
def xxh64(address: int, size: int, seed: _U64) -> _U64:
  """The hash of `size` bytes of memory."""
  at, end = address, address + size
  state = seed + _P5
  if size >= 32:
    a, b, c, d = seed + _P1 + _P2, seed + _P2, seed, seed - _P1
    while at + 32 <= end:
      a = _round(a, memory.load64(at))
      b = _round(b, memory.load64(at + 8))
      c = _round(c, memory.load64(at + 16))
      d = _round(d, memory.load64(at + 24))
      at += 32
    state = _rotate(a, 1) + _rotate(b, 7) + _rotate(c, 12) + _rotate(d, 18)
    for lane in (a, b, c, d):
      state = (state ^ _round(_U64(0), lane)) * _P1 + _P4
  state += _U64(size)
  while at + 8 <= end:
    state = _rotate(state ^ _round(_U64(0), memory.load64(at)), 27) * _P1 + _P4
    at += 8
  if at + 4 <= end:
    state = _rotate(state ^ memory.load32(at) * _P1, 23) * _P2 + _P3
    at += 4
  while at < end:
    state = _rotate(state ^ memory.load8(at) * _P5, 11) * _P1
    at += 1
  state = (state ^ (state >> _U64(33))) * _P2
  state = (state ^ (state >> _U64(29))) * _P3
  return state ^ (state >> _U64(32))


def of_strings(strings: pa.StringArray, seed: int = 0) -> fields.Array:
  """The uint64 hash of each string's UTF-8 bytes."""
  _, bounds, text = strings.buffers()
  ends = np.frombuffer(bounds, np.int32, len(strings) + 1, 4 * strings.offset)
  hashes = np.empty(len(strings), np.uint64)
  _hash_spans(text.address, ends.astype(np.int64), _U64(seed), hashes)
  return hashes


@numba.njit(cache=True, nogil=True)
def _hash_spans(
  address: int, bounds: fields.Array, seed: _U64, out: fields.Array
) -> None:
  for i in range(len(out)):
    out[i] = xxh64(address + bounds[i], bounds[i + 1] - bounds[i], seed)
