"""A description and a data frame to checked arrays and integer group codes, replayable on new data."""
