"""Leads from episodes to an update, in columns: the replay buffer, train batches and lean learners."""
