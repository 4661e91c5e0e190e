"""Finding, checking and loading photographs and their labels."""
