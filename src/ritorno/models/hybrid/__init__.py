"""Families with Mamba or convolution layers."""
