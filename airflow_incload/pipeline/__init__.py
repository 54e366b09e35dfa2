"""The pipeline file: its model, and running it in process."""
