"""Setting a machine up from its leader, with one line that needs only uv."""
