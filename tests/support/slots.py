"""Reading `sim`'s counts of issue slots."""

from collections import Counter


def slot_cycles(kernels):
    """Find how long each slot is busy. Two slots share the loads."""
    total = Counter()
    for kernel in kernels:
        total.update(kernel.slots)
    return {slot: issued / 2 if slot == "loads" else issued for slot, issued in total.items()}


def busiest(kernels):
    """Name the busiest slot, or several if they tie."""
    slots = slot_cycles(kernels)
    return [slot for slot, cycles in slots.items() if cycles == max(slots.values())]
