"""The broker, which chooses a site for a job from the descriptions that sites give."""
