"""Falsified bounds, broken weights, policies with memory, and devices."""

from dataclasses import replace

import pytest
import torch

import robench
from robench import certificates
from robench.certificates import returns, states
from robench.certificates.action_metrics import Certifier
from robench.nn.recurrent import Recurrent
from robench.policies import ContinuousPolicy, DiscretePolicy
from robench.runner import certification
from robench.storage import falsified
from robench.threats import Threat
from tests.discrete import walker
from tests.support import random_policy, target_of

pytestmark = pytest.mark.usefixtures("full_side_work")

THREAT = Threat(torch.ones(2))


def run(suite, **options):
    return robench.run(suite, agent=walker(2), attack="random", eps=[0.01, 1], episodes=3, jobs=1, **options).run


def assert_withdrawn(found, kind):
    assert [record.falsified for record in found.manifest.agents] == [kind]
    assert {row.note for row in (*found.certificates, *found.certified_returns)} == {falsified.NOTES[kind]}
    assert all(row.certified_rate is None and row.attained_rate is not None for row in found.certificates)
    assert all(row.certified_return is None for row in found.certified_returns)


def test_one_false_bound_costs_every_method_eps_and_return_its_certificate(suite, monkeypatch):
    honest = Certifier.metrics

    def too_good(self, box, mask, method):
        if method == "ibp" and box.radius.max() > 0.5:
            return {"certified_rate": torch.ones(len(box.centre))}
        return honest(self, box, mask, method)

    monkeypatch.setattr(Certifier, "metrics", too_good)
    policy, seen = walker(2).policy, states.visited(walker(2), [0], 6, stochastic=False)
    rows = certificates.certify(policy, THREAT, seen, [0.01, 1], ["crown", "ibp"]).rows
    assert len(rows) == 4 and all(row["note"] == falsified.PAST_BOUNDS and "certified_rate" not in row for row in rows)
    assert_withdrawn(run(suite, bounds=["crown", "ibp"]), "bounds")
    rows = robench.certify(walker(2), [0.01, 1], method=["crown", "ibp"], suite=suite)
    assert len(rows) == 4 and all(row.certified_rate is None for row in rows)


def test_an_episode_below_its_certificate_or_a_stored_note_withdraws_everything(suite):
    good = run(suite)
    assert falsified.upgrade_falsified(good) == good and good.certified_returns[0].certified_return is not None

    low = [good.episodes[0]._replace(total_reward=-99.0), *good.episodes[1:]]
    assert_withdrawn(falsified.withdraw_falsified(replace(good, episodes=low)), "return")
    noted = [good.certificates[0]._replace(certified_rate=None, note=falsified.PAST_BOUNDS), *good.certificates[1:]]
    assert_withdrawn(falsified.upgrade_falsified(replace(good, certificates=noted)), "bounds")
    noted = [good.certified_returns[0]._replace(note=falsified.PAST_RETURN), *good.certified_returns[1:]]
    assert_withdrawn(falsified.upgrade_falsified(replace(good, certified_returns=noted)), "return")


def test_a_weight_that_is_not_finite_is_an_error_even_where_the_outputs_are_finite():
    agent = walker(0, hidden=[4])
    agent.policy.net[0].bias.data[0] = -torch.inf
    seen = states.visited(agent, [0], 6, stochastic=False)
    with pytest.raises(robench.InputError, match="NaN or infinity"):
        certificates.certify(agent.policy, THREAT, seen, [0.1], ["ibp"])
    with pytest.raises(robench.InputError, match="NaN or infinity"):
        returns.certify(agent, THREAT, 0.1, [0], ["ibp"], None, 10)


class Clock(Recurrent):
    """Gives `outputs` multiples of its first input times the number of steps so far, so nothing at the start."""

    def __init__(self, outputs):
        super().__init__()
        self.register_buffer("factors", torch.arange(1.0, outputs + 1))

    def initial_memory(self):
        return torch.zeros(1)

    def step(self, inputs, memory):
        return memory * inputs[:, :1] * self.factors, memory + 1


def test_a_policy_with_memory_gets_a_labelled_one_step_certificate_and_no_other():
    limit = torch.tensor([99.0])
    agent = target_of(ContinuousPolicy(Clock(1), [2], -limit, limit, "clip")).agent
    seen = states.visited(agent, [0], 10, stochastic=False)
    (row,) = certificates.certify(agent.policy, THREAT, seen, [0.1], ["crown"]).rows
    assert "one step from the clean memory" in row["note"] and row["l2"] == pytest.approx(0.1 * 4.5, rel=1e-4)
    assert row["attained_l2"] == pytest.approx(0.1 * 4.5, rel=1e-4)  # 4.5 is the mean of the clock over ten steps
    assert not states.acts_alike(agent.policy, seen)
    for module in (agent.policy, agent.policy.net, agent.policy.at(torch.ones(1, 1))):
        with pytest.raises(robench.UnsupportedNetworkError, match="has memory"):
            robench.output_bounds(module, torch.zeros(2), torch.ones(2))

    discrete = replace(walker(0), policy=DiscretePolicy(Clock(3), [2], 3, stochastic=False))
    (row,) = returns.certify(discrete, THREAT, 0.1, [0], ["ibp"], None, 100).rows
    assert list(row) == ["note"] and "has memory" in row["note"]


def test_certificates_stay_on_the_cpu_where_the_device_has_no_double_precision(monkeypatch):
    def devices(name):
        policy, threat = certification.placed(target_of(random_policy()), name)
        return {tensor.device.type for tensor in (threat.scale, *policy.parameters())}

    def zeros(*size, dtype=None, **options):
        if dtype == torch.float64:
            raise TypeError("this device has no float64")
        return torch.empty(*size, **options)

    monkeypatch.setattr("robench.nn.compute.find_device", torch.device)
    assert devices("cpu:0") == {"cpu"} and devices("meta") == {"meta"}
    monkeypatch.setattr(torch, "zeros", zeros)
    assert devices("meta") == {"cpu"}


def test_certificates_are_computed_without_tf32():
    policy, seen = random_policy(), set()
    policy.register_forward_hook(lambda *_: seen.add(torch.backends.cudnn.allow_tf32))
    certificates.certify(
        policy, THREAT, certificates.States(torch.zeros(2, 2), torch.ones(2, 1).bool()), [0.1], ["ibp"]
    )
    assert seen == {False} and torch.backends.cudnn.allow_tf32
