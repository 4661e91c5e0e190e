"""Browsers as workers: the leader's gateway, the page that it serves, and the driver's client."""
