"""What can happen to a device of ours. For the host's tests and the VM's."""

from support import eventually

DAMAGE = {
    "deleted": ["link delete {0}"],
    "downed": ["link set {0} down"],
    # One request renames it and sets it up, because OVS may delete an internal port as soon as it has another name.
    "renamed": ["link set {0} down", "link set {0} name stray0 up"],
    "recreated": ["link delete {0}", "link add {0} up type veth peer name stray0"],
    "a tap again": ["link delete {0}", "tuntap add {0} mode tap", "link set {0} up"],
}


def check_repair(fabric, node, damage, ways, while_away):
    """`damage` says what happens to each device. Each way is a sender and an address."""
    fabric.was_damaged = True
    if while_away:
        fabric.lab.stop(node, "controller", kill=True)
    for number, (device, kind) in enumerate(damage.items()):
        lines = [line.format(device).replace("stray0", f"stray{number}") for line in DAMAGE[kind]]
        fabric.system.ip(node, lines, check=while_away)  # or else the controller may be quicker than we are
    fabric.lab.start(node, "controller")
    for sender, address in ways:
        fabric.run(sender, "ip", "neighbour", "flush", "all")  # so that it needs the slow path too
        eventually(lambda way=(sender, address): fabric.pings(*way), lambda: f"{damage}: {fabric.status()['warnings']}")
    fabric.until_healthy()
    eventually(lambda: "stray" not in fabric.run(node, "ip", "-brief", "link"), lambda: f"{damage}: a device is left")
