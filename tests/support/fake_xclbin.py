"""Wraps the stand-in aiecc's output as a real xclbin, with the sections that aiecc gives xclbinutil."""

import json
import subprocess
import uuid
from pathlib import Path

_KERNEL_ID = "0x901"
_SCALAR = {"address-qualifier": "SCALAR"}


def wrap(xclbinutil, path, columns):
    Path("image.pdi").write_bytes(path.read_bytes() + b"\0")
    for name, content in (("memory", _memory()), ("kernel", _kernel()), ("partition", _partition(columns))):
        Path(f"{name}.json").write_text(json.dumps(content))
    sections = ("MEM_TOPOLOGY:JSON:memory.json", "AIE_PARTITION:JSON:partition.json")
    command = [
        xclbinutil,
        *(f"--add-replace-section={each}" for each in sections),
        "--add-kernel=kernel.json",
    ]
    subprocess.run([*command, "--force", f"--output={path}"], check=True)


def _memory():
    common = {"m_type": "MEM_DRAM", "m_used": "1", "m_base_address": "0x4000000"}
    banks = [
        {**common, "m_tag": tag, "m_sizeKB": size} for tag, size in (("HOST", "0x10000"), ("SRAM", "0xc000"))
    ]
    return {"mem_topology": {"m_count": "2", "m_mem_data": banks}}


def _kernel():
    def argument(name, kind, offset, bank=None):
        place = {"address-qualifier": "GLOBAL", "memory-connection": bank}
        return {"name": name, "type": kind, "offset": hex(offset), **(place if bank else _SCALAR)}

    arguments = [
        argument("opcode", "uint64_t", 0),
        argument("instr", "char *", 8, "SRAM"),
        argument("ninstr", "uint32_t", 16),
        *(argument(f"bo{number}", "void*", 20 + 8 * number, "HOST") for number in range(5)),
    ]
    kernel = {
        "name": "MLIR_AIE",
        "type": "dpu",
        "extended-data": {"subtype": "DPU", "functional": "0", "dpu_kernel_id": _KERNEL_ID},
        "arguments": arguments,
        "instances": [{"name": "MLIRAIE"}],
    }
    return {"ps-kernels": {"kernels": [kernel]}}


def _partition(columns):
    group = {
        "name": "DPU",
        "type": "PRIMARY",
        "pdi_id": "0x01",
        "dpu_kernel_ids": [_KERNEL_ID],
        "pre_cdo_groups": ["0xC1"],
    }
    partition = {
        "name": "QoS",
        "operations_per_cycle": "2048",
        "inference_fingerprint": "0",
        "pre_post_fingerprint": "0",
        "partition": {"column_width": columns, "start_columns": [0]},
        "PDIs": [{"uuid": str(uuid.uuid4()), "file_name": "image.pdi", "cdo_groups": [group]}],
    }
    return {"aie_partition": partition}
