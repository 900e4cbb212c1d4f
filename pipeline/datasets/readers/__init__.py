"""Readers of the user's datasets: folders, tables, lists and the Hugging Face hub."""
