"""Whether `guaranteed` holds under a flood, and `max` under greed, on a link that is really that slow."""

import statistics

from pqslice.controller.topology.model import Json
from pqslice.lab.bench import rig
from pqslice.lab.bench.rig import Progress, Transfer

GUARANTEED_SHARE, MAX_SHARE, FLOOD_SHARE = 0.3, 0.2, 1.2  # of the link
# Jumbo frames, so that the flood fills the link and not the processor.
LINK_MTU, DATAGRAM = 9000, 8800
FLOODS = 4  # with so many, a fair share alone is less than the guarantee


def measure(capacity: int, backend: str, seconds: int, rounds: int, progress: Progress) -> Json:
    guaranteed, limit = int(capacity * GUARANTEED_SHARE), int(capacity * MAX_SHARE)
    floods = [f"flood{number}" for number in range(FLOODS)]
    slices: dict[str, Json] = {
        "gold": {"bandwidth": {"guaranteed": guaranteed}},
        "capped": {"bandwidth": {"max": limit}},
    }
    slices |= {name: {} for name in ["plain", *floods]}
    runs: dict[str, list[float]] = {"guaranteed": [], "unprotected": [], "max": []}

    def udp(rate: float) -> list[str]:
        return ["--udp", f"--bitrate={int(rate)}", f"--length={DATAGRAM}"]

    with rig.two_nodes({"mtu": LINK_MTU, "capacity": capacity}, slices, backend, progress) as lab:
        for number in range(rounds):
            for case, name in [("guaranteed", "gold"), ("unprotected", "plain")]:
                progress(f"round {number + 1} of {rounds}: {case}")
                noise = [
                    Transfer(lab.system, each, seconds + 2, *udp(FLOOD_SHARE * capacity / FLOODS)) for each in floods
                ]
                runs[case].append(Transfer(lab.system, name, seconds).received())
                for each in noise:
                    each.received()
            progress(f"round {number + 1} of {rounds}: max")
            runs["max"].append(Transfer(lab.system, "capped", seconds, *udp(2 * limit)).received())
    targets = {"guaranteed": guaranteed, "unprotected": guaranteed, "max": limit}
    results = [
        {
            "case": case,
            "target_mbit": targets[case] / 1e6,
            "got_mbit": round(got / 1e6, 1),
            "ratio": round(got / targets[case], 2),
        }
        for case, got in ((case, statistics.median(rates)) for case, rates in runs.items())
    ]
    return {"machine": rig.machine(), "capacity_mbit": capacity / 1e6, "seconds": seconds, "results": results}
