"""The loop driver, which takes the steps of a loop and submits many of them at once."""
