"""A party's sub-models and the solvers that fit them. Nothing here knows of sockets."""
