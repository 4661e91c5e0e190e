"""Distributing a call over devices, in tiles."""
