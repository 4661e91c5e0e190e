"""A party: it keeps its data, and answers the coordinator's requests as far as the job that it approved allows."""
