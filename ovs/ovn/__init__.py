"""OVN: its databases, what they say of the logical network, and a chassis's settings and fence."""
