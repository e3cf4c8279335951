"""Triton kernels. All arithmetic is in float32 but for the operands of `tl.dot`.

A grid follows a launch's capacity, and a program leaves at once if its rows are not live. Constants
come from the model's shape and the table in tuning.py, so that a few compilations serve every step.
A pointer that is optional may be None.
"""
