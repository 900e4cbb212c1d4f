"""The two papers, one file each, and the nets that a recipe builds from them."""
