"""Every size or count in a recipe has a limit, and so do the products that would not fit in memory."""

from pathlib import Path

import pytest
import torch

from robench.specs.poison import PoisonSuite
from robench.specs.trpo import TRPORecipe
from robench.training.registry import TRAINERS
from robench.training.trpo import TRPO
from tests.support import TRACK


def lacks_a_limit(setting):
    """Whether a setting's JSON schema, or any part of it, is an integer or a list without an upper limit."""
    limits = {"integer": {"maximum", "exclusiveMaximum"}, "array": {"maxItems"}}.get(setting.get("type"))
    parts = [*setting.get("anyOf", []), *setting.get("prefixItems", [])]
    parts += [setting["items"]] if "items" in setting else []
    return bool(limits and not limits & setting.keys()) or any(map(lacks_a_limit, parts))


@pytest.mark.parametrize("spec", [PoisonSuite, *(trainer.recipe_type for trainer in TRAINERS.values())])
def test_every_integer_and_list_has_a_limit(spec):
    schema = spec.model_json_schema()
    settings = [entry for table in (schema, *schema["$defs"].values()) for entry in table["properties"].items()]
    assert [name for name, setting in settings if lacks_a_limit(setting)] == ["format_version"]


WIDE = "[8192,8192,8192,8192,8192]"


@pytest.mark.parametrize(
    ("recipe", "changes", "cause"),
    [
        ("Hopper-v5/plain", f"actor_hidden={WIDE}", "weights"),
        ("Hopper-v5/plain", "updates_per_round=100000 batch_size=65536", "updates_per_round or batch_size"),
        ("Hopper-v5/paper-convex", "robust.full_backward=true batch_size=65536", "one update"),
        ("Ant-v5/paper-plain", "buffer_size=100000000 steps=100000000", "replay buffer"),
        ("CartPole-v1/plain", "hidden=[8192,8192] width=16", "weights"),
        ("PongNoFrameskip-v4/paper-plain", "buffer_size=100000000 steps=100000000", "replay buffer"),
        ("PongNoFrameskip-v4/paper-convex", "batch_size=65536", "one update"),
        ("Hopper-v5/paper-sever", f"value_hidden={WIDE}", "weights"),
        ("Hopper-v5/paper-sever", "hidden=[8192] batch_size=1000000", "one update"),
        ("Hopper-v5/paper-sever", "cg_steps=1000000000", "less than or equal to 1000"),
    ],
)
def test_what_could_not_fit_in_memory_is_refused_before_anything_is_written(recipe, changes, cause, refused):
    words = [word for change in changes.split() for word in ("--set", change)]
    assert cause in refused("train", recipe, "--out", "agent", *words) and not Path("agent").exists()


def test_trpo_runs_on_the_cpu_where_the_device_has_no_float64(monkeypatch, capsys):
    zeros = torch.zeros

    def as_on_mps(*size, dtype=None, device=None):
        if str(device) == "mps":
            raise TypeError("Cannot convert a MPS Tensor to float64")
        return zeros(*size, dtype=dtype, device=device)

    monkeypatch.setattr(torch, "zeros", as_on_mps)
    recipe = TRPORecipe(trainer="trpo", env=TRACK, batch_size=50)
    moved, plain = (TRPO(recipe, torch.device(name), None) for name in ("mps", "cpu"))
    moved.advance(), plain.advance()
    assert torch.equal(moved.vector, plain.vector) and "runs on the CPU" in capsys.readouterr().err
