"""A whole tensor of which each rank holds a shard, with the rules that run torch's functions on the shards.

It serves every axis of the mesh, and knows nothing of `Run`, loaders or models.
"""
