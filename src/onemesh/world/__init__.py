"""Who the ranks are, how they join, and the one gate that all our calls to them pass."""
