"""Stand-ins for Peano and aiecc: programs that insist on the real command lines, laid out as the wheels are.

What they write is JSON that names its inputs, for the stand-in pyxrt to compare. A file called `sabotage`
beside them makes one misbehave, and one called `core.elf` is what every core links to.
This module is the program too, so it imports nothing of ours.
"""

import contextlib
import hashlib
import json
import os
import re
import sys
from pathlib import Path

try:
    from support import fake_elf, fake_firmware, fake_xclbin
except ImportError:  # as a program
    import fake_elf
    import fake_firmware
    import fake_xclbin

PEANO = "22.0.0.2026092101+0006955e"
REAL_XCLBINUTIL = "IRON_TEST_XCLBINUTIL"  # If this variable names one, aiecc writes real xclbins.
_MODES = ("-O1", "-DIRON_PLAIN")


def digest(text):
    return hashlib.sha256(text.encode()).hexdigest()


def write_program(path, body):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!{sys.executable} -IS\n{body}\n")
    path.chmod(0o755)


class FakeToolchain:
    def __init__(self, site, mlir_aie="1.4.4", peano=PEANO):
        self.site, self.mlir_aie, self.peano = site, site / "mlir_aie", site / "llvm-aie"
        self.xclbinutil = site / "xrt/bin/xclbinutil"
        (self.mlir_aie / "include/aie_api").mkdir(parents=True)
        (self.peano / "lib/aie2p-none-unknown-elf").mkdir(parents=True)
        (site / f"mlir_aie-{mlir_aie}.dist-info").mkdir()
        (site / f"llvm_aie-{peano}.dist-info").mkdir()
        for path, function in ((self.mlir_aie / "bin/aiecc", "aiecc"), (self.peano / "bin/clang++", "clang")):
            start = f"import sys; sys.path.append({str(Path(__file__).parent)!r}); import fake_toolchain"
            write_program(path, f"{start}; fake_toolchain.{function}({str(site)!r}, '{mlir_aie} {peano}')")
        write_program(self.xclbinutil, "print('XRT Build Version: 2.21.75')")

    def sabotage(self, how):
        (self.site / "sabotage").write_text(how)

    def break_kernel(self, file, unless=None):
        """Peano fails on this source, such as "glu.cc", unless it is given this flag."""
        (self.site / "broken.json").write_text(json.dumps({"file": file, "unless": unless}))

    def limit_units(self, most):
        """aiecc cannot route an image of more units."""
        (self.site / "units").write_text(str(most))

    def size_kernels(self, usual, plain, frames=(64, 64)):
        """Each core links to an ELF in which every kernel has so many bytes, of program and of stack."""
        sizes = {"usual": (usual, frames[0]), "plain": (plain, frames[1])}
        (self.site / "sizes.json").write_text(json.dumps(sizes))

    def builds(self):
        """What was built since the last call: "object" or "xclbin" for each."""
        log = self.site / "calls"
        calls = log.read_text().split() if log.exists() else []
        log.unlink(missing_ok=True)
        return calls


def _require(condition, message):
    if not condition:
        sys.exit(f"some chatter\nerror: {message}\nmore chatter")


def _sabotage(site):
    path = Path(site, "sabotage")
    return path.read_text() if path.exists() else ""


def _setting(site, name):
    path = Path(site, name)
    return json.loads(path.read_text()) if path.exists() else None


def _begin(site, what):
    with open(Path(site, "calls"), "a") as log:
        log.write(f"{what}\n")
    how = _sabotage(site)
    _require(how != f"fail {what}", f"no {what} today")
    if how == f"skip {what}":
        print("xclbinutil: not found")
        sys.exit(0)


def clang(site, versions):
    words = sys.argv[1:]
    if words == ["--version"]:
        print(f"clang version {versions}\nInstalledDir: {site}")
        return
    _begin(site, "object")
    (triple,) = (word for word in words if word.startswith("--target="))
    _require(re.fullmatch(r"--target=aie2p?-none-unknown-elf", triple), triple)
    _require({"-std=c++20", "-c", "-D__AIE_API_AIE_ADF_HPP__"} <= set(words), "'adf.h' file not found")
    includes = [Path(word[2:]) for word in words if word.startswith("-I")]
    found = [folder for folder in includes if (folder / "aie_api").is_dir()]
    _require(found == [Path(site, "mlir_aie/include")], f"aie_api comes from {found}")
    (source,) = (word for word in words if word.endswith(".cc"))
    if (broken := _setting(site, "broken.json")) and broken["file"] == Path(source).name:
        _require(broken["unless"] in words, "unable to legalize instruction")
    for header in re.findall(r'#include [<"](iron/.*)[>"]', Path(source).read_text()):
        _require(any((folder / header).is_file() for folder in includes), f"'{header}' file not found")
    made = {"triple": triple, "defines": [word for word in words if word.startswith("-D")], "words": words}
    Path(words[words.index("-o") + 1]).write_text(json.dumps(made))


def aiecc(site, versions):
    *words, design = sys.argv[1:]
    if design in ("--help", "--version"):
        print(f"aiecc (mlir-aie declarative driver)\n  git SHA:  {digest(versions)[:10]}")
        if design == "--help" and _sabotage(site) != "no --unified":
            print("  --unified  - Compile all cores together")
        return
    options = dict(word.partition("=")[::2] for word in words)
    text = Path(design).read_text()
    old, new = bool(re.search(r"_dma_channels? =", text)), "#aie.end_port" in text
    if _sabotage(site) == "new spelling":
        _require(not old, "prod_dma_channel has been replaced by prod_port")
    else:
        _require(not new, "unknown attribute `end_port` in dialect `aie`")
    if "--get-xclbin" not in options:
        Path(options["--npu-insts-name"]).write_bytes(_bytes(fake_firmware.assemble(text)))
        return
    _begin(site, "xclbin")
    known = {"--get-xclbin", "--xclbin-name", "--get-npu-insts", "--npu-insts-name", "--peano", "--tmpdir"}
    known |= {"--unified"} if _sabotage(site) != "no --unified" else set()
    _require(set(options) == known, f"unknown or missing options in {words}")
    _require(Path(options["--peano"], "bin/clang++").is_file(), "--peano directory does not exist")
    _require(os.access(os.environ["AIE_XCLBINUTIL"], os.X_OK), "no xclbinutil")
    units = set(re.findall(r"objectfifo @(u\d+)_", text))
    _require(len(units) <= (_setting(site, "units") or len(units)), "Unable to find a legal routing")
    triple = f"--target={'aie2' if 'aie.device(npu1' in text else 'aie2p'}-none-unknown-elf"
    objects = re.findall(r'link_with = "([^"]+)"', text)
    _require(objects, "undefined symbol")
    for file in objects:
        _require(
            Path(file).is_file() and json.loads(Path(file).read_text())["triple"] == triple, f"bad {file}"
        )
    Path(options["--tmpdir"]).mkdir()
    Path(options["--tmpdir"], "link").symlink_to(design)
    sizes, elf = _setting(site, "sizes.json"), Path(site, "core.elf")
    made_with = {file: json.loads(Path(file).read_text())["words"] for file in objects}
    if sizes or elf.exists():
        links = dict(re.findall(r'private @(\w+)\(.*link_with = "([^"]+)"', text))
        for column, row, body in re.findall(r"(?s)aie\.core\(%\D*(\d+)_(\d+)\)(.*?)aie\.end", text):
            folder = Path(options["--tmpdir"], f"elfs_main_core_{column}_{row}")
            folder.mkdir()
            if sizes:
                names = re.findall(r"func\.call @(\w+)", body)
                versions = {n: "plain" if "-DIRON_PLAIN" in made_with[links[n]] else "usual" for n in names}
                linked = fake_elf.linked({name: sizes[version] for name, version in versions.items()})
            (folder / f"{folder.name}.elf").write_bytes(linked if sizes else elf.read_bytes())
        _require(_sabotage(site) != "refuse the ELF", "XAIE_INVALID_ELF")
    image = re.sub(r"(?ms)^    aie.runtime_sequence.*?^    }\n", "", text)
    image = re.sub(r"prod_port = #aie.end_port<DMA : (\d)>", r"prod_dma_channel = \1 : i32", image)
    image = re.sub(
        r"cons_ports = \[#aie.end_port<DMA : (\d)>\]", r"cons_dma_channels = array<i32: \1>", image
    )
    flags = {file: [word for word in _MODES if word in words] for file, words in made_with.items()}
    uuid = os.urandom(16).hex()  # as with the real one, no two xclbins are alike
    made = {"mlir": digest(image), "uuid": uuid, "pins": fake_firmware.pins(text), "flags": flags}
    Path(options["--xclbin-name"]).write_text(json.dumps(made))
    stream = fake_firmware.assemble(text)
    if xclbinutil := os.environ.get(REAL_XCLBINUTIL):
        xclbin = Path(options["--xclbin-name"]).absolute()
        with contextlib.chdir(options["--tmpdir"]):
            fake_xclbin.wrap(xclbinutil, xclbin, columns=stream[1] & 0xFF)
    stream[-1] += _sabotage(site) == "another format"
    Path(options["--npu-insts-name"]).write_bytes(_bytes(stream))


def _bytes(words):
    return b"".join(word.to_bytes(4, "little") for word in words)
