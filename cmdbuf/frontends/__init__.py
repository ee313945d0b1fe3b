"""Ways to record other than by hand. They use a buffer and its Recorder, and nothing private."""
