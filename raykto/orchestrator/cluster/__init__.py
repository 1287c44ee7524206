"""All that imports Ray. Its private parts serve the private cluster alone."""
