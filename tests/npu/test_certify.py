"""An image is tried before it is trusted, and the verdict is kept."""

import pytest
from support.fake_jobs import sums, trial_of

from iron.backends import cache, get_backend
from iron.backends.npu import DispatchError, MissingBuildError, WrongImageError


def certify():
    get_backend("npu").certify(sums().image, trial_of(sums()))


def verdicts():
    return [entry.label for entry in cache.entries() if entry.kind == "npu-verdict"]


def test_an_image_is_tried_once(machine, chip):
    certify()
    machine.restart()
    certify()
    assert verdicts() == ["sum_and_difference passed"]
    cache.clear()
    certify()
    assert chip.counts["runs"] == 1
    assert not cache.entries(), "a verdict in memory needs nothing from disk"


def test_a_wrong_image_stays_refused_until_the_cache_is_cleared(machine, chip):
    chip.miscompiled.add("sum_and_difference")
    for restart in (False, True, False):
        with pytest.raises(WrongImageError, match=r"(?s)sums differ.*mlir-aie 1\.4\.4, Peano 22"):
            certify()
        chip.miscompiled.clear()
        if restart:
            machine.restart()
    assert chip.counts["runs"] == 2
    cache.clear()
    machine.restart()
    certify()


@pytest.mark.parametrize("change", ["firmware", "driver", "device", "XRT", "toolchain"])
def test_a_verdict_holds_for_one_binary_device_driver_and_firmware(machine, chip, change):
    certify()
    if change == "firmware":
        (machine.pci / "fw_version").write_text("1.1.2.64")
    elif change == "driver":
        (machine.root / "sys/module/amdxdna").mkdir(parents=True)
        (machine.root / "sys/module/amdxdna/version").write_text("2.23.0")
    elif change == "device":
        chip.name = "NPU Krackan 1"
    elif change == "XRT":
        (machine.root / "usr/lib").mkdir(parents=True)
        (machine.root / "usr/lib/libxrt_coreutil.so.2.25.0").touch()
    else:
        machine.install_toolchain(peano="23.0.0")
    machine.restart()
    chip.miscompiled.add("sum_and_difference")
    with pytest.raises(WrongImageError):
        certify()


def test_a_wrong_result_that_does_not_repeat_is_no_verdict(chip):
    chip.outcomes.append("spoil")
    certify()
    assert not verdicts()


def test_a_timeout_is_no_verdict(chip):
    chip.outcomes.append("TIMEOUT")
    with pytest.raises(DispatchError):
        certify()
    assert not verdicts()
    certify()
    assert chip.counts["runs"] == 2


def test_a_missing_entry_is_no_verdict(machine, chip):
    get_backend("npu").compile(sums())
    machine.remove_toolchain()
    with pytest.raises(MissingBuildError):
        get_backend("npu").certify(sums().image, trial_of(sums(columns=2)))
    assert not verdicts()
