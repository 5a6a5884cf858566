"""Bounds on the resources that the key exchange may use. They are local choices, like the values in `timing`."""

# Offers to one peer that are waiting for their Accept. Further tunnels wait in a queue. These are the large messages,
# and all of them must fit into the channel's buffers, because a node does not read while its own messages are stuck.
MAX_UNANSWERED_OFFERS = 128

# Offers that the initiator makes before it sends them. The responder then works while the next ones are being made.
MAX_OFFERS_AT_ONCE = 32

# Inbound SAs of one tunnel. The responder rejects an Offer beyond this, so that a peer that rekeys without pause
# cannot fill the backend.
MAX_INBOUND_SAS = 32

# A node postpones a rekey while this many of the tunnel's inbound SAs are waiting for removal. That leaves room
# below MAX_INBOUND_SAS for the SA in use and for the new one.
MAX_LINGERING_SAS = MAX_INBOUND_SAS - 2
