"""Each stage takes values and returns a typed value. None records anything."""
