"""Caffe's file formats, layers and solver, without Caffe."""
