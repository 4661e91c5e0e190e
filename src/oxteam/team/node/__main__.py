"""Starts the daemon. multiprocessing would run a main module of any other name again in every executor."""

from oxteam.team.node.daemon import main

main()
