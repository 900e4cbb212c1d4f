"""The steps of a run, in order: finetune, extract, svm, fit, evaluate and report."""
