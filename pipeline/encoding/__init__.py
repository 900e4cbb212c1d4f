"""From image files to stored features."""
