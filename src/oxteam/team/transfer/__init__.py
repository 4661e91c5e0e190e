"""Sending files, modules and weights to workers, by the hash of their content."""
