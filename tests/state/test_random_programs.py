"""Random programs give the results, and make the calls, that a plain model of them does."""

import pytest
from random_programs import Session, check_sessions


def test_on_the_main_thread():
    for seed in range(10):
        Session(seed).run(10)


def test_on_three_threads_at_once():
    check_sessions(range(10, 20), programs_each=10, threads=3)


@pytest.mark.soak
@pytest.mark.parametrize("thousand", range(20))
@pytest.mark.timeout(1800)
def test_twenty_thousand(thousand):
    seeds = range(100 * (thousand + 1), 100 * (thousand + 2))
    check_sessions(seeds, programs_each=10, threads=1 + thousand % 3)
