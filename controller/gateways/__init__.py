"""IKEv2 gateways: a slice's way to a third party's equipment."""
