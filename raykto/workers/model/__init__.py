"""From token ids to log-probabilities."""
