"""Translates a Python function to the intermediate representation that every back end reads."""
