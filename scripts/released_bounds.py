"""The bound engine against auto_LiRPA, on the agents released with the SA-MDP paper.

    python scripts/released_bounds.py RELEASE STATES.safetensors

The file holds `<Env>/<family>/states` and `radius`, and the outputs that a search reached in those boxes as
`attained_lower` and `attained_upper`. A ratio is the mean certified l2 over the mean l2 of those attained ranges.
alpha-CROWN gets enough iterations to fill at least the time that `split` took, and is intersected with IBP.
"""

import argparse
import math
import statistics
import time
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TypeVar

import torch
from release import checkpoint
from safetensors.torch import load_file
from torch import Tensor, nn

import robench
from robench.bounds import lirpa
from robench.bounds.engine import intersect
from robench.bounds.layers import Interval
from robench.nn import compute

T = TypeVar("T")
TIE = 1e-4  # ratios closer than this may differ by rounding alone


def timed(work: Callable[[], T]) -> tuple[T, float]:
    began = time.perf_counter()
    return work(), time.perf_counter() - began


def l2(net: nn.Module, states: Tensor, bounds: Interval) -> float:
    action = net(states).tanh()
    return float(torch.maximum(bounds[1].tanh() - action, action - bounds[0].tanh()).norm(dim=1).mean())


def alpha_crown(net: nn.Module, box: Interval, seconds: float) -> tuple[Interval, float]:
    iterations, took = 4, 0.0
    while took < seconds:
        graph = lirpa.traced(net, box[0], optimize_bound_args={"iteration": iterations, "early_stop_patience": 10**6})
        with torch.enable_grad():
            bounds, took = timed(partial(lirpa.compute, graph, *box, "CROWN-Optimized"))
        iterations = math.ceil(1.2 * iterations * seconds / took)
    return intersect(bounds, lirpa.compute(graph, *box, "IBP")), took


@compute.one_thread()
@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("release", type=Path)
    parser.add_argument("reference", type=Path)
    parser.add_argument("--states", type=int, default=64, help="for split and alpha-CROWN; 0 times CROWN alone")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    reference, speeds, ratios, wins = load_file(options.reference), [], list[float](), 0
    for env, family in sorted({tuple(key.split("/")[:2]) for key in reference}):
        net = robench.load_agent(checkpoint(options.release, env, family)).net
        states, radius, *reached = (
            reference[f"{env}/{family}/{name}"] for name in ("states", "radius", "attained_lower", "attained_upper")
        )
        box = states - radius, states + radius
        graph = lirpa.traced(net, states)
        pair = partial(robench.output_bounds, net, *box), partial(lirpa.compute, graph, *box, "CROWN")
        rounds = [[min(timed(work)[1] for _ in range(5)) for work in pair] for _ in range(3)]
        ours, theirs = map(min, zip(*rounds, strict=True))
        speeds.append(theirs / ours)
        print(f"{env} {family}: CROWN {1000 * ours:.1f} ms, {speeds[-1]:.1f} times auto_LiRPA's speed", flush=True)
        if count := options.states:
            states, box = states[:count], (box[0][:count], box[1][:count])
            split, seconds = timed(partial(robench.output_bounds, net, *box, "split"))
            tuned, took = alpha_crown(net, box, seconds)
            attained = l2(net, states, (reached[0][:count], reached[1][:count]))
            crown, ratio, alpha = (
                l2(net, states, bounds) / attained for bounds in (robench.output_bounds(net, *box), split, tuned)
            )
            ratios, wins = [*ratios, ratio], wins + (ratio < alpha - TIE)
            print(f"  crown {crown:.4f}, split {ratio:.4f}, alpha-CROWN {alpha:.4f}")
            print(f"  a state took split {seconds / count:.2f} s, and alpha-CROWN {took / count:.2f} s")
    print(f"CROWN's speed: geometric mean {statistics.geometric_mean(speeds):.1f}, least {min(speeds):.1f}")
    if ratios:
        print(f"split: mean ratio {statistics.fmean(ratios):.3f}, tighter than alpha-CROWN on {wins} of {len(ratios)}")


if __name__ == "__main__":
    main()
