"""Say what each Xid calls for. The immediate actions are those of NVIDIA's Xid catalogue of October 2025."""

from typing import Literal

Recovery = Literal["reset", "reboot"]

FELL_OFF_THE_BUS, RECOVERY_CHANGED = 79, 154
FATAL = {
    48: "an uncorrectable memory error",
    62: "its microcontroller halted",
    64: "it could not retire bad memory",
    FELL_OFF_THE_BUS: "it fell off the bus",
    95: "an uncontained memory error",
    119: "its firmware stopped answering",
    120: "a firmware error",
    140: "an unrecovered memory error",
}
"""These Xids show that the card itself has failed, so they quarantine it. A reset would only hide the cause."""
NEEDS_RESET = frozenset({46, 74, 109, 110, 136, 143, 155, 156, 158})
"""A program or a neighbour can cause these Xids, so the card is sound again after its reset."""
RECOVERIES: dict[int, Recovery] = {1: "reset", 2: "reboot", 3: "reset", 4: "reset", 6: "reset", 7: "reboot"}
"""The keys are NVML's recovery actions, which Xid 154 also reports. 0 means that the card needs none."""

_RESTART_THE_PROGRAM = (
    *(8, 11, 13, 25, 31, 32, 39, 40, 41, 60, *range(68, 73), 75, 76, 77, 80, *range(82, 87), 88, 89),
    *(*range(96, 106), *range(126, 136), 139),
)
_IGNORE = (14, 37, 38, 43, 44, 63, 66, 67, 92, 93, 106, 107, 108, 121, 137, 141, 152, 153, 157, 160, 161)
_ADVICE = {
    **dict.fromkeys(_RESTART_THE_PROGRAM, "It ends only the program that met it. See that program's log"),
    **dict.fromkeys(_IGNORE, "It calls for no action"),
    **dict.fromkeys(FATAL, "The card failed. Check its power and riser"),
    **dict.fromkeys(NEEDS_RESET, "It calls for a reset of the card"),
    **dict.fromkeys(range(144, 151), "It reports an NVLink error. Check the link"),
    45: "It often follows another error. Look at the Xids before it",
    54: "The card lacks auxiliary power. Check its power connectors",
    94: "The card contained a memory error, and stays in use. Restart the program that met it",
    RECOVERY_CHANGED: "It reports the recovery that another Xid calls for. Look at the Xids before it",
}


def advice(code: int) -> str:
    """Say what the Xid means and what to do. A code that the catalogue does not list blames nobody."""
    return _ADVICE.get(code, "Its cause is not known here. Look it up in NVIDIA's Xid catalogue")
