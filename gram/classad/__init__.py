"""HTCondor's ClassAd expressions."""
