"""Random programs give the results, and make the calls, that a plain model of them does."""

from random_programs import Session, check_sessions


def test_on_the_main_thread():
    for seed in range(10):
        Session(seed).run(10)


def test_on_three_threads_at_once():
    check_sessions(range(10, 20), programs_each=10, threads=3)
