"""The process that runs one machine's workers, and the ways to start it."""

# The daemon's own exit statuses. One that is killed on Windows ends with 1, or whatever its killer chooses.
REFUSED = 72  # the leader will not have this machine
FAILED = 73
