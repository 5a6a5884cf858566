"""`bench throughput`: slices beside the same switch in clear, wireguard-go and strongSwan.

`plan` lists the cases, a site (`in_lab` or `on_machines`) provides paths for them, `sweeping` interleaves their
`trials`, and `results` judges the targets. The clear path exists only here.
"""
