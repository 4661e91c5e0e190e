"""Browsers as workers: the leader's gate, the page behind it, and a caller's way to them."""
