"""What the MX operators agree on."""

from iron.formats.dtypes import E4M3, E5M2, U8

CODE_DTYPES = {"e4m3": E4M3, "e5m2": E5M2, "e2m1": U8}
BLOCK_BYTES = {"e4m3": 32, "e5m2": 32, "e2m1": 16}
GRANULE = 64 * 32  # The scales of this tile fill 64 bytes.
