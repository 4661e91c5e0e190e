"""The job queue: the leader decides and remembers, and an agent on each machine does as it says."""
