"""The torch learner: any `nn.Module`, on the CPU or a GPU."""
