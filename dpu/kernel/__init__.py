"""The `kernel` backend: XFRM states and policies, in software or in the card."""
