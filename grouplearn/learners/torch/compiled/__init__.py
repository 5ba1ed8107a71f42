"""Runs plug-in algorithms, which are written in torch, on compiled networks.

Torch does only the arithmetic of the methods that the plug-in overrides. The forward pass, the backward pass, the
optimizer and every other method stay compiled.
"""
