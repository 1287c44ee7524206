"""The output folder, its lock, signals, and the records that the pipeline keeps."""
