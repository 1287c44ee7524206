"""From the rows of a file to token ids."""
