import functools

from torch.onnx._internal.exporter._registration import ONNXRegistry

# torch builds the same table of operators for every export, which is half of a small network's.
ONNXRegistry.from_torchlib = staticmethod(functools.cache(ONNXRegistry.from_torchlib))
