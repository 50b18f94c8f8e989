"""The library keeps to its container's limits, and leaves the caller's process as it found it."""

import threading
import time
import warnings

import numpy as np
import pytest
from threadpoolctl import threadpool_info, threadpool_limits

import latentmundlak as lm
from latentmundlak.studies import replication
from latentmundlak.studies.running import Result
from latentmundlak.support import memory, threads
from tests.helpers import grouped_data, posterior_at

HOST, TWO_GB = str(2**63 - 4096), "2000000000\n"
CONTROL_GROUPS = {
    "container": ("0::/", {"memory.max": TWO_GB}),
    "batch job": ("0::/slurm/job/step", {"slurm/job/memory.max": TWO_GB, "slurm/job/step/memory.max": "max\n"}),
    "old container": ("4:memory:/docker/abc\n1:cpu,cpuacct:/\n0::/", {"memory/memory.limit_in_bytes": TWO_GB}),
    "old batch job": (
        "4:memory:/slurm/job",
        {"memory/memory.limit_in_bytes": HOST, "memory/slurm/job/memory.limit_in_bytes": TWO_GB},
    ),
}


@pytest.mark.parametrize("kind", CONTROL_GROUPS)
def test_the_memory_check_follows_the_limit_of_a_container_or_job(kind, tmp_path, monkeypatch):
    memberships, files = CONTROL_GROUPS[kind]
    for name, text in {"memberships": memberships, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(memory, "_MEMBERSHIPS", tmp_path / "memberships")
    monkeypatch.setattr(memory, "_CONTROL_GROUPS", tmp_path)
    memory.require_memory(1.9e9, "This", "Ask for less.")
    with pytest.raises(lm.ModelError, match=r"2\.1 GB of memory; there are 2\.0 GB"):
        memory.require_memory(2.1e9, "This", "Ask for less.")


def test_without_control_groups_the_machine_is_the_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "_MEMBERSHIPS", tmp_path / "absent")
    memory.require_memory(1e8, "This", "Ask for less.")
    with pytest.raises(lm.ModelError, match="GB of memory"):
        memory.require_memory(1e16, "This", "Ask for less.")


def threads_used():
    seen = set()
    threads.in_parallel(lambda _: (seen.add(threading.get_ident()), time.sleep(0.01)), range(16))
    return len(seen)


def native_threads():
    return [pool["num_threads"] for pool in threadpool_info()]


@pytest.mark.parametrize(("granted", "asked", "expected"), [(1, None, 1), (8, 2, 2), (2, 8, 2), (4, None, 4)])
def test_pools_keep_to_the_containers_cores_and_the_callers(granted, asked, expected, monkeypatch):
    monkeypatch.setattr("os.cpu_count", lambda: 64)
    monkeypatch.setattr("joblib.cpu_count", lambda: granted)
    with threadpool_limits(3):
        before = native_threads()
        with threads.bounded_cores(asked):
            assert threads_used() == expected
            assert native_threads() == [min(count, expected) for count in before]
        assert threads_used() == granted and native_threads() == before


def test_a_fits_cores_bound_the_pools_that_it_opens(monkeypatch):
    sizes, executor = [], threads.ThreadPoolExecutor
    monkeypatch.setattr("joblib.cpu_count", lambda: 8)
    monkeypatch.setattr(
        threads, "ThreadPoolExecutor", lambda size, **rest: sizes.append(size) or executor(size, **rest)
    )
    model = lm.Model("Y ~ X + latent(X, gr=id) + (1|id)", lm.load_data("siblings_gaussian"))
    model.fit(cores=2, random_seed=1, progressbar=False, idata_kwargs={"log_likelihood": True})
    assert max(sizes) == 2


def test_a_pool_inside_a_pool_adds_no_threads():
    counts = []
    threads.in_parallel(lambda _: counts.append(threads_used()), range(2))
    assert counts == [1, 1]


@pytest.mark.filterwarnings("ignore:2 fits failed")
def test_a_study_on_threaded_workers_leaves_the_callers_settings(monkeypatch):
    distributed = pytest.importorskip("distributed")
    first_in, second_in, inside = threading.Event(), threading.Event(), []

    def overlapping(*_):
        """The fit that starts second ends last."""
        is_second = first_in.is_set()
        (second_in if is_second else first_in).set()
        inside.append((second_in.wait(30), threads.usable_cores()))
        time.sleep(0.3 * is_second)
        return Result.failure(lm.ModelError("not fitted"))

    monkeypatch.setattr(replication, "run", overlapping)
    local = {
        "protocol": "tcp://",
        "host": "127.0.0.1",
        "dashboard_address": None,
        "scheduler_kwargs": {"dashboard": False, "dashboard_address": "127.0.0.1:0"},
    }
    with (
        distributed.LocalCluster(n_workers=1, threads_per_worker=2, processes=False, **local) as cluster,
        cluster.get_client() as client,
        threadpool_limits(2),
    ):
        before = list(warnings.filters), native_threads()
        lm.simulate.study(conditions={"groups": 20}, estimators=["mundlak"], replications=2, client=client)
        assert (list(warnings.filters), native_threads()) == before
    assert inside == [(True, 1)] * 2


VALUES = {"Intercept": 0, "x": 1, "w": 2, "sigma": 3, "1|g_sigma": 4}


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ({"x": "a", "w": "b"}, {"x": "b", "w": "a"}),
        ({}, {"x": "w", "w": "x"}),
        ({"x": "w", "w": "x"}, {"x": "x", "w": "w"}),
        ({"x": "a", "1|g_sigma": "b"}, {"x": "b", "1|g_sigma": "a"}),
    ],
    ids=str,
)
def test_aliases_that_are_swapped_after_a_fit_are_refused_until_they_are_set_back(before, after, tmp_path):
    model = lm.Model("y ~ x + w + (1|g)", grouped_data())
    model.set_alias(before)
    idata = posterior_at(model, {before.get(name, name): value for name, value in VALUES.items()}, draws=10)
    expected = model.read(model._provenance.stamp(idata)).vector
    model.set_alias(after)
    for call in (model.predict, model.summary, lambda idata: model.save(tmp_path / "fit", idata)):
        with pytest.raises(lm.ModelError, match="other aliases"):
            call(idata)
    with pytest.raises(lm.ModelError, match="other aliases"):
        model.read(model._provenance.stamp(idata))  # as fit(file=..., file_refit="never") does
    model.set_alias({name: before.get(name, name) for name in after})
    np.testing.assert_array_equal(model.read(idata).vector, expected)
