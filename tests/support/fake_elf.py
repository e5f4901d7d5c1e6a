"""Writes an ELF file with only the sizes of a core's functions. It imports nothing of ours."""

import struct


def linked(functions):
    """Each of `functions` has its size and that of its frame, which is below 2^14."""
    names, symbols, frames, address = b"\0", bytes(16), b"", 0
    for name, (size, frame) in functions.items():
        symbols += struct.pack("<IIIBBH", len(names), address, size, 0x12, 0, 1)
        names += f"{name}\0".encode()
        frames += struct.pack("<IBB", address, frame & 127 | 128, frame >> 7)
        address += size
    # Each section has a name, a type, flags, a linked section, the size of an entry, and its bytes.
    sections = [
        ("", 0, 0, 0, 0, b""),
        (".text", 1, 6, 0, 0, bytes(address)),
        (".stack_sizes", 1, 0, 0, 0, frames),
        (".symtab", 2, 0, 4, 16, symbols),
        (".strtab", 3, 0, 0, 0, names + b".text\0.stack_sizes\0.symtab\0.strtab\0"),
    ]
    body, headers = b"", b""
    for name, kind, flags, link, entry, data in sections:
        place = sections[-1][-1].index(f"{name}\0".encode())
        headers += struct.pack("<10I", place, kind, flags, 0, 52 + len(body), len(data), link, 0, 1, entry)
        body += data
    start = struct.pack("<2H5I6H", 2, 0, 1, 0, 0, 52 + len(body), 0, 52, 0, 0, 40, len(sections), 4)
    return b"\x7fELF\1\1\1" + bytes(9) + start + body + headers
