"""XXH3-64 of more than 240 bytes, for kernels.

numba does not vectorise this by itself, so it is written as LLVM vector code,
which compiles to whatever SIMD the machine has. It is several times as fast as
XXH64, and the fill hashes every byte that it copies.
"""

from typing import Any

from llvmlite import ir
from numba import extending
from numba import types
from numba.core import cgutils

# The constants of the xxHash specification.
_SECRET = bytes.fromhex(
  "b8fe6c3923a44bbe7c01812cf721ad1cded46de9839097db7240a4a4b7b3671f"
  "cb79e64eccc0e578825ad07dccff7221b8084674f743248ee03590e6813a264c"
  "3c2852bb91c300cb88d0658b1b532ea371644897a20df94e3819ef46a9deacd8"
  "a8fa763fe39c343ff9dcbbc7c70b4f1d8a51e04bcdb45931c89f7ec9d9787364"
  "eac5ac8334d3ebc3c581a0fffa1363eb170ddd51b7f0da49d316552629d4689e"
  "2b16be587d47a1fc8ff8b8d17ad031ce45cb3a8f95160428afd7fbcabb4b407e"
)
PRIMES = (
  0x9E3779B185EBCA87,
  0xC2B2AE3D27D4EB4F,
  0x165667B19E3779F9,
  0x85EBCA77C2B2AE63,
  0x27D4EB2F165667C5,
)
_PRIME32 = 0x9E3779B1
_START = [0xC2B2AE3D, *PRIMES[:4], 0x85EBCA77, PRIMES[4], _PRIME32]
_AVALANCHE = 0x165667919E3779F9

_INT32, _INT64, _INT128 = (ir.IntType(bits) for bits in (32, 64, 128))
_LANES = ir.VectorType(_INT64, 8)  # One stripe of 64 bytes.
_NEIGHBOURS = ir.VectorType(_INT32, 8)([lane ^ 1 for lane in range(8)])


@extending.intrinsic
def hash_long(_: Any, address: Any, size: Any) -> Any:
  """The hash of `size` bytes of memory, which must be more than 240."""
  return types.uint64(types.int64, types.int64), _generate


def _generate(context: Any, b: Any, _: Any, arguments: Any) -> Any:
  address, size = arguments
  constant = cgutils.make_bytearray(_SECRET)
  secret = context.insert_unique_const(b.module, "xxh3_secret", constant)
  secret = b.ptrtoint(secret, _INT64)
  state = cgutils.alloca_once_value(b, _LANES(_START))

  def load(base: Any, offset: Any) -> Any:
    at = b.inttoptr(b.add(base, offset), _LANES.as_pointer())
    return b.load(at, align=1)

  def key(offset: int) -> Any:
    return load(secret, _INT64(offset))

  def accumulate(stripe: Any, keys: Any) -> None:
    mixed = b.xor(stripe, keys)
    low = b.and_(mixed, _LANES([2**32 - 1] * 8))
    product = b.mul(low, b.lshr(mixed, _LANES([32] * 8)))
    swapped = b.shuffle_vector(stripe, stripe, _NEIGHBOURS)
    b.store(b.add(b.load(state), b.add(product, swapped)), state)

  # All stripes but the last, in blocks of 16 that each end with a scramble.
  stripes = b.lshr(b.sub(size, _INT64(1)), _INT64(6))
  with cgutils.for_range(b, stripes) as loop:
    in_block = b.and_(loop.index, _INT64(15))
    stripe = load(address, b.shl(loop.index, _INT64(6)))
    accumulate(stripe, load(secret, b.shl(in_block, _INT64(3))))
    with b.if_then(b.icmp_unsigned("==", in_block, _INT64(15)), likely=False):
      lanes = b.load(state)
      lanes = b.xor(b.xor(lanes, b.lshr(lanes, _LANES([47] * 8))), key(128))
      b.store(b.mul(lanes, _LANES([_PRIME32] * 8)), state)
  accumulate(load(address, b.sub(size, _INT64(64))), key(121))

  lanes = b.xor(b.load(state), key(11))
  wide = [
    b.zext(b.extract_element(lanes, _INT32(n)), _INT128) for n in range(8)
  ]
  result = b.mul(size, _INT64(PRIMES[0]))
  for left, right in zip(wide[::2], wide[1::2], strict=True):
    product = b.mul(left, right)
    folded = b.xor(product, b.lshr(product, _INT128(64)))
    result = b.add(result, b.trunc(folded, _INT64))
  result = b.mul(b.xor(result, b.lshr(result, _INT64(37))), _INT64(_AVALANCHE))
  return b.xor(result, b.lshr(result, _INT64(32)))
