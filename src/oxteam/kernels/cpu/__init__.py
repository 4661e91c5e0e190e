"""Machine code that computes a block of neighbouring cells at once."""
