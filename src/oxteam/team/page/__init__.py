"""The leader's status page."""
