"""Split, rewrite, convert and validate ONNX and StableHLO models.

The public names are listed in `__init__.pyi`. Each is imported on first use, so that a host that
only runs a partition never loads the compiler.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
