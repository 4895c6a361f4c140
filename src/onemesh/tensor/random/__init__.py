"""Random numbers that depend on each element's place in the whole tensor, and not on who holds it."""
