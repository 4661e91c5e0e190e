"""WGSL, and running it on this machine's GPU or a browser's."""
