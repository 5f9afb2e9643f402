"""The broker, which chooses a site for each job from what the sites offer, and submits it there."""
