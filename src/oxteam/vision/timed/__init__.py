"""`oxteam train --time`: the best model that the team can make by a deadline."""
