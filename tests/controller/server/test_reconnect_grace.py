"""For how long after a server's start a node that has not connected is not yet down."""

import pytest

from pqslice.controller.server.health.reconnect_grace import ReconnectGrace


def end_of_grace(missing_at, begins_at=0):
    """The first whole second at which it is over. `missing_at` gives the number of missing nodes at each second."""
    grace = ReconnectGrace()
    grace.update(0, missing_at(0))
    grace.begin(begins_at)
    for now in range(begins_at, 1000):
        grace.update(now, missing_at(now))
        if grace.is_over:
            assert not grace.is_storm
            return now
    return None


@pytest.mark.parametrize(
    ("missing_at", "end"),
    [
        pytest.param(lambda now: 1, 6, id="one node stays away"),
        pytest.param(lambda now: max(1, 11 - now), 13, id="a node arrives each second"),
        pytest.param(lambda now: 1000, 15, id="a whole fleet stays away"),
        pytest.param(lambda now: max(0, 1000 - 250 * (now // 12)), 51, id="a storm comes in waves"),
        pytest.param(lambda now: 1000 - now, 60, id="nodes trickle in without end"),
    ],
)
def test_it_lasts_while_nodes_keep_arriving(missing_at, end):
    assert end_of_grace(missing_at) == end


def test_a_slow_first_assessment_does_not_use_it_up():
    assert end_of_grace(lambda now: 1, begins_at=20) == 26


def test_an_arrival_counts_if_it_is_noticed_late_but_not_once_the_grace_is_over():
    grace = ReconnectGrace()
    grace.update(0, missing_nodes=3)
    grace.begin(0)
    grace.update(10, missing_nodes=2)
    assert not grace.is_over
    grace.update(13, missing_nodes=2)
    grace.update(14, missing_nodes=1)
    assert grace.is_over
