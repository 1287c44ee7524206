"""The stages of the pipeline. They run one after another and meet in storage."""
