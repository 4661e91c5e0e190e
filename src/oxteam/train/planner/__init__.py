"""Who computes what, and how long it will take. Pure functions of numbers."""
