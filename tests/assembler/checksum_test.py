import pyarrow as pa
import xxhash

from assembler.fill import checksum


def test_the_kernels_hash_is_the_librarys_at_every_length_and_alignment():
  text = "".join(chr(33 + (7 * n) % 200) for n in range(150))
  strings = [text[:length] for length in range(150)]
  for seed in (0, 2**64 - 1):
    hashes = checksum.of_strings(pa.array(strings)[1:], seed)
    expected = [xxhash.xxh64_intdigest(s.encode(), seed) for s in strings[1:]]
    assert hashes.tolist() == expected
