"""Executors: the child processes in which workers do a driver's work."""
