"""Unlabelled photos: finding them, searching them, and writing out their tags."""
