"""Layouts that are plain torch, written once for every backend: panels, blocks, FFT, convolution and Kronecker."""
