# A laptop and a board behind NAT, each in one slice through dpu-a. Both slices use the same addresses.
version: 1
name: edge

nodes:
  dpu-a: {address: 192.0.2.1, uplink: p0}
  dpu-b: {address: 192.0.2.2, uplink: p0}

switches: [core]
links:
  - {between: [dpu-a, core]}
  - {between: [dpu-b, core]}

slices:
  red:
    tenant: acme
    description: Factory robots, and their engineers
    endpoints:
      db: {node: dpu-b, port: pf0vf0, ip: 10.1.0.2/24}
    clients:
      gateway: dpu-a
      pool: 10.1.0.128/25  # also for whoever gets a `pqslice client token red/NAME`
      members:
        laptop: {}
        board: {ip: 10.1.0.50}

  blue:
    tenant: globex
    description: Video analytics
    endpoints:
      db: {node: dpu-b, port: pf0vf1, ip: 10.1.0.2/24}
    clients:
      gateway: dpu-a
      members:
        camera: {ip: 10.1.0.60}
