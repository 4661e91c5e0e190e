"""The process that calls `fit`. It shares the work out, commits each step and writes checkpoints."""
