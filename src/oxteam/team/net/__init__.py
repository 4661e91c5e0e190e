"""Addresses, TLS settings, ordered messages and remote calls."""
