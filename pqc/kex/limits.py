"""Bounds on the resources that the key exchange may use. They are local choices, like the values in `timing`."""

# Exchanges that the initiator runs with one peer at the same time. Further tunnels wait in a queue.
MAX_CONCURRENT_EXCHANGES = 128

# Offers that the initiator makes before it sends them. The responder then works while the next ones are being made.
MAX_OFFERS_AT_ONCE = 32

# Inbound SAs of one tunnel. The responder rejects an Offer beyond this, so that a peer that rekeys without pause
# cannot fill the backend.
MAX_INBOUND_SAS = 32

# A node postpones a rekey while this many of the tunnel's inbound SAs are waiting for removal. That leaves room
# below MAX_INBOUND_SAS for the SA in use and for the new one.
MAX_LINGERING_SAS = MAX_INBOUND_SAS - 2
