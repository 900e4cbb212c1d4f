"""Finding, decoding and resizing images, and recognising near-duplicates."""
