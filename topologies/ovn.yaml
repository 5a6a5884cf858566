# Three OVN chassis. docs/ovn.md takes it from here to two routed slices.
version: 1
name: ovn

ovn:                              # the lab runs its own OVN in place of these
  northbound: tcp:192.0.2.10:6641
  southbound: tcp:192.0.2.10:6642

nodes:
  hv-1: {address: 192.0.2.1}
  hv-2: {address: 192.0.2.2}
  hv-3: {address: 192.0.2.3}

slices:
  red:                            # declared here; a switch can also mark itself with external_ids:pqslice=true
    ovn: {switch: red}
