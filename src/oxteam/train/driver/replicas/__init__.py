"""The trainers of a run, as its driver knows them: who holds the state, what they are sent, and who is lost."""
