"""Every private torch API that onemesh uses, and every patch that it makes. Each has a test."""
