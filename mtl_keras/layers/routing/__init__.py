"""Routing networks: blocks, the router that chooses among them, and its learners."""
