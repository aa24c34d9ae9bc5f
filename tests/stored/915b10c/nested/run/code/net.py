from torch import nn


class Net(nn.Sequential):
    def __init__(self, info):
        super().__init__(nn.Linear(info.input_shape[0], 4), nn.BatchNorm1d(4), nn.Tanh(), nn.Linear(4, 3))
