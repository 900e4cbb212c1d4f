"""One file a step, and beside them what several steps do to a run."""

# The commands that make a model, in their order. Each of the last three fits some of its heads.
STEPS = ("finetune", "extract-features", "svm", "fuse")
