"""A round on the ranks of `torch.distributed`."""
