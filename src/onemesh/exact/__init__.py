"""What makes many ranks equal one device: gradients, random numbers, batch statistics and sharding."""
