"""`oxteam doctor`: what is wrong with this machine or its team, and the cure."""
