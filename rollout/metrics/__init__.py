"""What a collection counts, and where that is logged."""
