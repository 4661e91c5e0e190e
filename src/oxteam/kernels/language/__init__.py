"""From a Python function to the typed form that every back end reads."""
