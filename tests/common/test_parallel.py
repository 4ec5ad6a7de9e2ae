import os
import signal
import time

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bcn_keras.common import parallel
from bcn_keras.common.errors import UserError
from bcn_keras.common.parallel import for_each_file, in_lists, in_parallel, in_processes
from tests.helpers import start_python

ORPHANS = """
import os, time
from bcn_keras.common import parallel
parallel.cores = lambda: 2
print(*set(parallel.in_processes(lambda items: [os.getpid()], range(9), 10**6)), flush=True)
time.sleep(99)
"""


@pytest.fixture
def _two_cores(monkeypatch):
    monkeypatch.setattr(parallel, "cores", lambda: 2)


@given(st.lists(st.integers(), max_size=200), st.integers(1, 9))
def test_results_come_in_order(items, size):
    assert list(in_parallel(str, items, size)) == for_each_file(str, items) == list(map(str, items))
    assert list(in_lists(items, size)) == [items[i : i + size] for i in range(0, len(items), size)]


def test_a_list_does_not_wait_for_slow_items(monkeypatch):
    clock = [0]
    monkeypatch.setattr(parallel.time, "monotonic", lambda: clock[0])

    def items():
        for seconds in (0, 0, 0, 0, 2, 0, 2):
            clock[0] += seconds
            yield seconds

    assert list(in_lists(items(), 3, seconds=1)) == [[0, 0, 0], [0, 2], [0, 2]]


@pytest.mark.usefixtures("_two_cores")
def test_a_large_job_runs_in_other_processes_and_in_the_callers_folder(tmp_path, monkeypatch):
    def places(items):
        return [(item, os.getpid(), os.getcwd()) for item in items]

    assert {pid for _, pid, _ in in_processes(places, range(50))} == {os.getpid()}
    list(in_processes(places, range(50), job_size=10**6))
    monkeypatch.chdir(tmp_path)
    items, pids, folders = zip(*in_processes(places, range(3000)), strict=True)
    assert (items, {*folders}) == (tuple(range(3000)), {str(tmp_path)})
    assert os.getpid() not in pids


@pytest.mark.usefixtures("_two_cores")
def test_a_killed_process_ends_the_job_with_a_message_and_the_next_one_works():
    with pytest.raises(UserError, match="has been killed"):
        list(in_processes(lambda _: os.kill(os.getpid(), signal.SIGKILL), range(3000)))
    assert list(in_processes(list, range(3000))) == list(range(3000))


def test_no_process_outlives_a_killed_job():
    with start_python("-c", ORPHANS) as job:
        children = [psutil.Process(int(pid)) for pid in job.stdout.readline().split()]
        job.kill()
    deadline = time.monotonic() + 60
    while any(child.is_running() and child.status() != "zombie" for child in children):
        assert time.monotonic() < deadline
        time.sleep(0.1)
    assert children
