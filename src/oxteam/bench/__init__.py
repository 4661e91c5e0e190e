"""`oxteam bench`: what a device does on a graph network and on a dense one. docs/bench.md gives the method."""
