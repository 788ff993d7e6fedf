import numpy as np
import pyarrow as pa
import xxhash

from assembler.fill import checksum
from payloads.store import shard


def test_the_kernels_hash_is_the_librarys_at_every_length_and_alignment():
  text = "".join(chr(33 + (7 * n) % 200) for n in range(150))
  strings = [text[:length] for length in range(150)]
  for seed in (0, 2**64 - 1):
    hashes = checksum.of_strings(pa.array(strings)[1:], seed)
    expected = [xxhash.xxh64_intdigest(s.encode(), seed) for s in strings[1:]]
    assert hashes.tolist() == expected


def test_the_kernels_checksum_is_the_writers_across_stripes_and_blocks():
  data = np.random.default_rng(0).integers(0, 256, 3300, np.uint8)
  for size in range(1, 3290):
    part = data[size % 8 :][:size]
    found = checksum.of_field(part.ctypes.data, size)
    assert found == shard.field_checksum(part.tobytes())
