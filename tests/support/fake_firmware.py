"""The instruction format, written a second time: for the stand-in aiecc to write, and the chip to read.

Both go by the channels that the MLIR text pins. It imports nothing of ours.
"""

import re

_HEADERS = {"npu1": 0x06030100, "npu2": 0x06040100}
_VALID = 0x02000000


def pins(text):
    """Each shim fifo's [column, from the host, channel]."""
    found = {}
    for name, source, sink, rest in re.findall(r"objectfifo @(\w+)\(%tile_(\d+)_\d, {%tile_(\d+)(.*)", text):
        if match := re.search(r"(prod|cons)_(?:dma_channel|port)s? = (?:array<i32: |.*DMA : )?(\d)", rest):
            sends = match[1] == "prod"
            found[name] = [int(source if sends else sink), int(sends), int(match[2])]
    return found


def assemble(text):
    target, columns = re.search(r"aie.device\((npu\d)(?:_(\d)col)?", text).groups()
    where, operations = pins(text), []
    for line in text.splitlines():
        if match := re.search(r"dma_wait {symbol = @(\w+)", line):
            column, sends, channel = where[match[1]]
            operations.append([0x80, 16, column << 16 | sends, channel << 24 | 0x10100])
        elif match := re.search(r"dma_memcpy_nd\(%arg(.*)\) {id = (\d+) : i64, metadata = @(\w+)", line):
            numbers = map(int, re.findall(r"\d+", match[1]))
            operations += _transfer(target, where[match[3]], int(match[2]), "issue_token" in line, *numbers)
    words = [word for operation in operations for word in operation]
    width = int(columns or {"npu1": 4, "npu2": 8}[target])
    return [_HEADERS[target], 0x100 | width, len(operations), 16 + 4 * len(words), *words]


def _transfer(target, pin, bd, token, argument, _a, _b, _c, offset, n3, n2, n1, n0, s3, s2, s1, _s0):
    column, sends, channel = pin
    place, control = column << 25 | 0x1D000 + 32 * bd, column << 25 | 0x1D200 + 16 * sends + 8 * channel
    fields = [n0 // 4 * n1 * n2, 0, 0, 0, {"npu1": 2, "npu2": 3}[target] << 30, _VALID, 0, _VALID]
    if (n1 > 1 and s1 != n0) or (n2 > 1 and s2 != n0 * n1):
        fields[3] = n0 // 4 << 20
        fields[4] |= n1 << 20 | (s1 // 4 - 1) * (n1 > 1)
        fields[5] |= (s2 // 4 - 1) * (n2 > 1)
    if n3 > 1 and s3:
        fields[6] = (n3 - 1) << 20 | s3 // 4 - 1
    return [
        [1, 0, place, 48, *fields],
        [0x81, 48, 0, 0, 0, 0, place + 4, 0, argument, 0, offset, 0],
        *[[3, 0, control, 0, 15 << 8, 0x1F00, 28]] * token,
        [0, 0, control + 4, 0, token << 31 | (n3 - 1) << 16 | bd, 24],
    ]


def disassemble(words, target, columns, where):
    """What the registers make of a stream: ("wait", fifo) and transfers."""
    assert (words[0], words[1], words[3]) == (_HEADERS[target], 0x100 | columns, 4 * len(words)), "bad header"
    fifos = {tuple(pin): name for name, pin in where.items()}
    descriptors, hosts, controllers, at = {}, {}, set(), 4
    for _ in range(words[2]):
        code = words[at]
        size = {0: 6, 1: 12, 3: 7, 0x80: 4, 0x81: 12}[code]
        operation, at = words[at : at + size], at + size
        if code == 1:
            descriptors[operation[2]] = operation[4:]
            hosts.pop(operation[2], None)
        elif code == 0x81:
            hosts[operation[6] - 4] = operation[8], operation[10]
        elif code == 3:
            assert operation[4:6] == [15 << 8, 0x1F00]
            controllers.add(operation[2])
        elif code == 0x80:
            yield "wait", fifos[operation[2] >> 16, operation[2] & 1, operation[3] >> 24]
        else:
            address, value = operation[2] - 4, operation[4]
            column, control, bd = address >> 25, (address & 0x1FFFFFF) - 0x1D200, value & 0xF
            place, token = column << 25 | 0x1D000 + 32 * bd, bool(value >> 31)
            assert not token or address in controllers, "a token with no controller to go to"
            length, repeat, dims, stride = _shape(descriptors[place], (value >> 16 & 0xFF) + 1)
            name = fifos[column, control // 16, control % 16 // 8]
            yield "transfer", name, *hosts[place], length, bd, repeat, token, dims, stride
    assert at == len(words), "words after the last operation"


def _shape(fields, repeat):
    assert fields[7] == _VALID and fields[3] & 0xFFFFF == 0
    total, n0, n1 = fields[0], fields[3] >> 20 & 0x3FF, fields[4] >> 20 & 0x3FF
    s1, s2, s3 = (4 * ((fields[i] & 0xFFFFF) + 1) for i in (4, 5, 6))
    assert fields[6] >> 20 in (0, repeat - 1)
    dims = ((n1, s1), (total // (n0 * n1), s2)) if n0 else ()
    return 4 * (n0 or total), repeat, dims, s3 if fields[6] else 0
