# Two slices that each reach a third party's strongSwan. Both sides of both use the same addresses.
version: 1
name: ikev2

nodes:
  dpu-a: {address: 192.0.2.1}
  dpu-b: {address: 192.0.2.2}

slices:
  red:
    tenant: acme
    endpoints:
      web: {node: dpu-a, port: pf0vf0, ip: 10.1.0.1/24}
    gateways:
      plant:
        node: dpu-b
        ip: 10.1.0.254/24
        peer: 198.51.100.1
        remote_subnets: [172.16.0.0/24]
        psk_file: red-plant.psk
        method: ppk # with strongSwan 6 at both ends, `mlkem` and no `ppk_file`
        ppk_file: red-plant.ppk

  blue:
    tenant: globex
    endpoints:
      web: {node: dpu-a, port: pf0vf1, ip: 10.1.0.1/24}
    gateways:
      office:
        node: dpu-b
        ip: 10.1.0.254/24
        peer: 203.0.113.1
        remote_subnets: [172.16.0.0/24]
        psk_file: blue-office.psk
        method: ppk
        ppk_rotation:
          # What `pqslice ppk --fingerprint` prints on the peer. `lab up` fills in its own far side's.
          fingerprint: "000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000"
          every: 15m
