"""`pipeline review`: labelling pictures in a browser, while a model learns from the labels."""
