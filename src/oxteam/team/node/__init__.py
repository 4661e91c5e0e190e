"""The process that runs one machine's workers, and the ways to start it."""
