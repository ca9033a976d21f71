"""The observation statistics that Stable-Baselines3's `VecNormalize.save` writes."""

from pathlib import Path

import numpy as np
import torch
from torch import nn

from robench.errors import InputError, describe
from robench.importers import pickles
from robench.nn import weights
from robench.nn.networks import Normalise
from robench.storage import files

FIX = "give the file that VecNormalize.save wrote for this agent"


def read(path: Path) -> tuple[Normalise, nn.Module] | None:
    """The normalising and the clipping layer, or None if only rewards were normalised."""
    weights.check_plausible(path)
    record = pickles.read(files.read_bytes(path, 256 << 20), path, FIX)
    if type(record).__name__ != "VecNormalize":
        raise InputError(f"{path}: holds the unexpected class {type(record).__name__}, not VecNormalize; {FIX}")
    try:
        state = record.state
        if not state["norm_obs"]:
            return None
        mean, variance = (np.asarray(pickles.array(state["obs_rms"].state[key]), float) for key in ("mean", "var"))
        variance, limit = variance + float(state["epsilon"]), float(state["clip_obs"])
        if not (
            np.isfinite(mean + variance).all() and (variance > 0).all() and limit > 0 and mean.shape == variance.shape
        ):
            raise ValueError("they are not finite and positive")
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise InputError(f"{path}: its observation statistics are unusable ({describe(error):.100}); {FIX}") from None
    return Normalise(torch.tensor(mean), torch.tensor(np.sqrt(variance))), nn.Hardtanh(-limit, limit)
