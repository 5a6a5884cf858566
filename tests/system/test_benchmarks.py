"""Each benchmark, briefly. Only what holds on any machine is asserted."""

import pytest
from support import pqslice

from pqslice.lab.bench import bandwidth, keys, scale

pytestmark = [pytest.mark.system, pytest.mark.quiet]


def test_bandwidth_holds_on_a_slow_link():
    ratios = {
        each["case"]: each["ratio"]
        for each in bandwidth.measure(100 * 10**6, "engine", 3, 1, lambda _: None)["results"]
    }
    assert ratios["guaranteed"] > 0.8 and ratios["guaranteed"] > ratios["unprotected"] and 0.6 < ratios["max"] < 1.3


def test_the_throughput_benchmark_measures_every_path_and_sees_the_wire():
    sweeps = "--sweep streams,latency,link,rekey --capacity 100M"
    effort = "--slices 1 --streams 1 --runs 1 --duration 0.1 --backend engine --json"
    report = pqslice("bench", "throughput", *sweeps.split(), *effort.split()).json
    assert [(each["wire"], each["clear_gbit"] > 0 < each["slice_gbit"]) for each in report["results"]] == [
        ("whole", True),
        ("segmented", True),
    ]
    whole, segmented, idle, loaded, link, declared, rekey = (each["paths"] for each in report["rows"])
    assert list(segmented) == list(idle) == list(loaded) == ["clear", "slice", "wireguard-go", "strongswan"]
    assert all(each["wire_bytes"]["most"] > 1514 for each in whole.values())
    assert all(each["wire_bytes"]["most"] <= 1514 and each["gbit"]["least"] > 0 for each in segmented.values())
    # The same lab, after its link was swapped for a slow one.
    assert all(0 < each["slice"]["gbit"]["most"] < 0.2 for each in (link, declared))
    assert rekey["rekeying"]["rekeyed"]["most"] >= 1
    assert report["sender_sysctls"] == {"net.ipv4.tcp_tso_rtt_log": "14"}


def test_the_keying_benchmark_measures_both_and_a_rekey_of_all_loses_nothing():
    ours, theirs = keys.measure([200], "engine", 1, lambda _: None)["results"]
    assert (ours["keyed_by"], theirs["keyed_by"]) == ("pqslice", "strongSwan") and theirs["rekey_seconds"] > 0
    assert ours["frames"] > 400 and ours["lost"] == 0


def test_the_scale_benchmark_compares_its_sizes():
    result = scale.measure([2, 20], "engine", 1, 0.5, lambda _: None)
    assert result["growth"]["tunnels"] == 10 and all(
        row["add_one_ms"] > 0 < row["memory_mb"] for row in result["results"]
    )
