"""Named tensors to bytes and back, bit for bit, without pickle.

Updates, checkpoints and the network all use this format.

```python
import torch
from fedcore import codec

tensors = {"weight": torch.randn(4, 4)}
assert torch.equal(codec.decode(codec.encode(tensors))["weight"], tensors["weight"])
```

A message holds at most 131,072 tensors of up to 64 dimensions, with 16 MiB of index. Only
little-endian machines are supported. Scratch memory of at most about 60 MiB is kept for later
calls. Much of the speed comes from huge pages, so expect less where Linux's transparent huge pages
are off, and on other systems.

Tensors on an accelerator are differenced and split into planes there, and give the same bytes as on
the CPU. A device without streams, such as MPS, goes through the CPU a chunk at a time. **This has
never run on a GPU:** the tests use the CPU and a fake device, which cannot show a fault of timing
between streams.

## Format 1

A message is a header followed by chunks. Integers are unsigned and little-endian, and `xxh3` is the
64-bit XXH3 hash.

| Header | Bytes |
| --- | --- |
| The magic `89 46 43 54`, which ends in "FCT" | 4 |
| The version, 1 | 1 |
| The length of the index | 4 |
| The low half of the `xxh3` of those nine bytes | 4 |
| The index | its length |
| The `xxh3` of the index | 8 |

**The index** is a MessagePack list with one `[name, dtype, shape, differenced, tied_to]` for each
tensor. The name is UTF-8 as `bin`, and the dtype is torch's name for it, such as "float32".
`differenced` is true if the tensor is stored against the base's tensor of that name. `tied_to` is
nil, or the position of the earlier entry that holds this one's data.

**Words.** A tensor is a row-major run of words of 1, 2, 4 or 8 bytes; a complex number is two
words. If it is differenced, each word becomes its wrapping difference from the base's word,
zigzagged: 0, -1, 1, -2 become 0, 1, 2, 3. Otherwise a float of two bytes or more has its top 16
bits rotated left by one, which gives the exponent a byte of its own. The word's width and its
treatment (differenced, rotated or neither) make a *coding*.

**Chunks** are not listed, but follow from the index. Go through it in order, and skip empty and
tied entries.

- A tensor of 1 MiB or more becomes chunks at once. With `n = ceil(bytes / 2 MiB)`, each has
  `words / n` words, rounded up to a multiple of 64, and the last has the rest.
- A smaller tensor joins a pool. Each coding has one pool for tensors under 64 KiB, and one for the
  others. If the tensor would take its pool past 2 MiB, the pool first becomes a chunk, and the
  tensor starts a new one.
- The pools that remain at the end become the last chunks, the oldest first.

A chunk has one *plane* for each byte of its words: plane `i` is byte `i` of every word.

| Chunk | Bytes |
| --- | --- |
| The stored length of each plane | 4 each |
| If it is differenced, the `xxh3` of the base's words for this chunk | 8 |
| The checksum | 8 |
| The stored planes | their lengths |

The checksum is the `xxh3` of the chunk's other bytes. Its seed is the index's `xxh3` plus the
chunk's number from 0, modulo `2**64`.

**Planes.** A plane that is stored at its full length is raw. A shorter one starts with a byte for
its mode:

- Mode 0 is followed by one zstd frame that states its size.
- Mode 1 is followed by an offset (1 byte), the length of the first frame (4 bytes), and two such
  frames. The offset was subtracted from each byte, modulo 256, and the plane was padded with a zero
  to an even length and cut into halves. Byte `i` of the first frame holds the low nibbles of both
  halves' byte `i`, with the first half's in its low four bits. The second frame holds the high
  nibbles in the same way.
"""

from fedcore.codec.reader import MAX_BYTES, decode, read
from fedcore.codec.writer import encode, write

__all__ = ["MAX_BYTES", "decode", "encode", "read", "write"]
