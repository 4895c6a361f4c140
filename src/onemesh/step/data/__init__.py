"""From a data set to one device's batch, with its tensors sharded. Begin at `loader`."""
