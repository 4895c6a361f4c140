"""Write for one device, run on many, get the same answer.

The public names are listed in `__init__.pyi`. Each is imported at its first use, so that the
command line starts without torch.
"""

import importlib as _importlib

import lazy_loader

from onemesh._util import pickled_names as _pickled_names

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
# `om.tensor` is a function. Only a package's first import binds its name here.
_importlib.import_module("onemesh.tensor")
del globals()["tensor"]
_pickled_names.serve_old_names()
