"""The stages that change what a kernel finds in memory, and see whether its results follow."""

import ctypes

import numpy as np

from mxshim.tensor import Array
from mxshim.testing import channel
from mxshim.testing.differences import beyond_rounding, bits, largest_difference
from mxshim.testing.guard import LOUD, PAGE, PAST
from mxshim.testing.harness import VARIES, Harness, Layout, Place, Results, Trial, dirt_for

_M_PERTURB = -6  # makes malloc fill what it hands out
_DIRT = (np.nan, 3)  # NaN survives `0 * old`, and a number survives `max(old, x)`


def repeats(harness: Harness, trial: Trial, plain: Results) -> None:
    mallopt = ctypes.CDLL(None).mallopt
    for heap_byte in (0, 0x80, 0xC0):
        mallopt(_M_PERTURB, heap_byte)
        again = harness.run(trial)
        mallopt(_M_PERTURB, 0)
        for (phase, name), first in plain.items():
            second = again[phase, name]
            if (bits(first) != bits(second)).any():
                gap = largest_difference(first, second)
                detail = f"{name} differs by up to {gap:.3g} between runs with one seed"
                harness.find("varies", phase, detail, name)
                harness.repeatable &= not beyond_rounding(first, second).any()
                break  # later results may differ only because this one does


def outputs(harness: Harness, trial: Trial, plain: Results) -> str | None:
    if harness.in_python:
        return "outputs always start as zeros in Python"
    for phase in dict.fromkeys(phase for phase, _ in plain):
        places = [place for place in plain if place[0] == phase and "input" not in place[1]]
        untouched = {place: bits(plain[place]) == 0 for place in places}
        affected = {place: np.zeros(plain[place].shape, bool) for place in places}
        for dirt in _DIRT:
            dirty = harness.run(trial, Layout(dirty_phase=phase, dirt=dirt))
            for place in places:
                untouched[place] &= bits(dirty[place]) == bits(dirt_for(dirty[place], dirt))
                affected[place] |= beyond_rounding(plain[place], dirty[place])
        for place in places:
            name = place[1]
            if harness.repeatable and (affected[place] & ~untouched[place]).any():
                detail = f"{name} is accumulated into, in {_which(affected[place])}"
                harness.find("unwritten", phase, detail, name)
            elif untouched[place].any():
                detail = f"{name} is not written in {_which(untouched[place])}"
                harness.find("unwritten", phase, detail, name)
    return None if harness.repeatable else VARIES


def workspace(harness: Harness, trial: Trial, plain: Results) -> str | None:
    if "workspace 0" not in harness.names:
        return None
    for byte in (0xFF, LOUD):
        if place := _first_change(harness, plain, harness.run(trial, Layout(workspace=byte))):
            harness.find("workspace", place[0], f"{place[1]} depends on what a workspace held")
    return None if harness.repeatable else VARIES


def bounds(harness: Harness, trial: Trial, plain: Results) -> None:
    """Find reads that stop short of a guard page, by changing the bytes around each buffer."""
    names = list(harness.names)
    if _first_change(harness, plain, harness.run(trial, Layout(loud=frozenset(names)))):
        for name in names:
            loud = harness.run(trial, Layout(loud=frozenset([name])))
            if place := _first_change(harness, plain, loud):
                harness.found_overrun(place[0], name, PAST, 0)


def alignment(harness: Harness, trial: Trial, plain: Results) -> None:
    """Halve the alignment until a result changes. Each step is reported first, as it may crash."""
    enough = PAGE
    while enough > harness.promised_alignment:
        channel.send(enough=enough)
        if place := _first_change(harness, plain, harness.run(trial, Layout(enough // 2))):
            detail = f"needs {enough}-byte alignment: with less, {place[1]} changes"
            harness.find("alignment", place[0], detail)
            break
        enough //= 2
    channel.send(enough=None)


def last_bytes(harness: Harness, trial: Trial, plain: Results) -> None:
    """Put each buffer's very end at a guard page, which a kernel is entitled to crash on."""
    channel.send(unaligned=True)
    harness.run(trial, Layout(alignment=0))
    channel.send(unaligned=False)


def _first_change(harness: Harness, plain: Results, other: Results) -> Place | None:
    changed = (place for place in plain if beyond_rounding(plain[place], other[place]).any())
    return next(changed, None) if harness.repeatable else None


def _which(flags: Array) -> str:
    first = [int(each) for each in np.unravel_index(np.argmax(flags), np.shape(flags))]
    return f"{np.count_nonzero(flags)} of {flags.size} elements, from {first}"
