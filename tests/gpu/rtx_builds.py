"""A test subprocess: prints for each ONNX file whether TensorRT for RTX builds it."""

import os
import sys

import tensorrt_rtx as trt

logger = trt.Logger(trt.Logger.INTERNAL_ERROR)
builder = trt.Builder(logger)
for path in sys.argv[1:]:
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, logger)
    plan = parser.parse_from_file(path) and builder.build_serialized_network(network, builder.create_builder_config())
    print("built" if plan else "rejected", flush=True)
os._exit(0)
