"""The front end: static files that need no build step."""
