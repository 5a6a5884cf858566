"""Each benchmark, briefly. Only what holds on any machine is asserted."""

import pytest

from pqslice.lab.bench import bandwidth, keys, scale, throughput

pytestmark = [pytest.mark.system, pytest.mark.quiet]


def test_bandwidth_holds_on_a_slow_link():
    ratios = {
        each["case"]: each["ratio"]
        for each in bandwidth.measure(100 * 10**6, "engine", 3, 1, lambda _: None)["results"]
    }
    assert ratios["guaranteed"] > 0.8 and ratios["guaranteed"] > ratios["unprotected"] and 0.6 < ratios["max"] < 1.3


def test_the_throughput_benchmark_measures_both_paths():
    results = throughput.measure(1500, "engine", 1, 1, lambda _: None)["results"]
    assert len(results) == 4 and all(each["clear_gbit"] > 0 and each["slice_gbit"] > 0 for each in results)


def test_the_keying_benchmark_measures_both_and_a_rekey_of_all_loses_nothing():
    ours, theirs = keys.measure([200], "engine", 1, lambda _: None)["results"]
    assert (ours["keyed_by"], theirs["keyed_by"]) == ("pqslice", "strongSwan") and theirs["rekey_seconds"] > 0
    assert ours["frames"] > 400 and ours["lost"] == 0


def test_the_scale_benchmark_compares_its_sizes():
    result = scale.measure([2, 20], "engine", 1, 0.5, lambda _: None)
    assert result["growth"]["tunnels"] == 10 and all(
        row["add_one_ms"] > 0 < row["memory_mb"] for row in result["results"]
    )
