"""The sharding algebra: sizes, meshes, layouts and reshards. It knows nothing of ONNX."""
