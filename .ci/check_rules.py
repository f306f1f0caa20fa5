"""The simulator fails if any one of the four rules on who has a task is taken out."""

import pytest

import agora
from test_agora import simulate

SEEDS = range(60)
# Each rule, and what the simulator must then complain of.
RULES = {
    "_run_out_clocks": "stalled",
    "_relieve_seats": "has gone, and has",
    "_make_offers": "stalled",
    "_end_offers": "has let .* pass|who is busy",
}


@pytest.mark.parametrize("rule", RULES)
def test_the_simulator_fails_without_a_rule(monkeypatch, rule):
    monkeypatch.setattr(agora, rule, lambda desk: None)
    with pytest.raises(AssertionError, match=RULES[rule]):
        for seed in SEEDS:
            simulate(seed)
