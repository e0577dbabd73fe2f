"""Carries `fp8inductor run` into a child process, such as Lightning's or torch's `spawn`'s.

This folder is on the child's PYTHONPATH, so Python imports this file at start-up.
"""

import importlib.machinery
import importlib.util
import os
import sys

if importlib.util.find_spec("fp8inductor"):  # the child may be another Python
    from fp8inductor.launch import bootstrap

    bootstrap.activate()

# This file hides any other of its name.
_others = [x for x in sys.path if x != os.path.dirname(__file__)]
if (_spec := importlib.machinery.PathFinder.find_spec(__name__, _others)) and _spec.loader:
    sys.modules[__name__] = importlib.util.module_from_spec(_spec)
    _spec.loader.exec_module(sys.modules[__name__])
