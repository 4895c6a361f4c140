"""The check of a script that makes no `om.Run`: DDP, FSDP2, Accelerate, Lightning or a `Trainer`.

The N ranks run first, and record their samples, draws, weights and gradients. One rank then replays that: its
loaders give the ranks' samples, joined, and each step starts from their weights. Each process leaves a
`Trace`, and the `judge_` files make findings and notes from those. Each has its own words and cures, and asks
`Runs` for any further run that it needs.
"""
