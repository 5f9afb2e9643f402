"""The steps that take a job from its preparation to its clean-up, on fork or a scheduler."""
