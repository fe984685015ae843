"""One step: forward, backward, balance, update. This plain path defines the result."""
