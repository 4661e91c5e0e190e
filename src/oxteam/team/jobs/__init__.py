"""The job queue: the leader stores and places the jobs, and an agent on each machine runs them."""
