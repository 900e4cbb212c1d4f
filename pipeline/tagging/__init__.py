"""A user's photos: prediction, search, the outputs and the review page."""
