"""The recurrence of a state-space layer, computed for all positions at once."""

import torch
from torch.nn import functional as F


def scan(decay: torch.Tensor, drive: torch.Tensor) -> torch.Tensor:
    """state[t] = decay[t] * state[t - 1] + drive[t], for [batch, time, channels].

    Each round doubles how far back a position has seen, so there are log2(time) rounds.
    """
    reach = 1
    while reach < drive.shape[1]:
        earlier = (0, 0, reach, -reach)
        drive = drive + decay * F.pad(drive, earlier)
        decay = decay * F.pad(decay, earlier)
        reach *= 2
    return drive
