"""Python runs this at the start of every simulated process, since it is first on the path.

It imports nothing early: when torch is imported, and by whom, is part of what is being tested.
"""

import faulthandler
import importlib
import importlib.util
import sys

# After each of these modules of torch, ours is imported, and its `intercept` is called.
INTERCEPTORS = {
    "torch": "simulated_gpu.operators",
    "torch._inductor.async_compile": "simulated_gpu.compiled",
}


class InterceptAfterImport:
    def __init__(self):
        self._being_found = set()

    def find_spec(self, name, path=None, target=None):
        if name not in INTERCEPTORS or name in self._being_found:
            return None
        self._being_found.add(name)
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._being_found.remove(name)
        execute = spec.loader.exec_module

        def execute_and_intercept(module):
            execute(module)
            importlib.import_module(INTERCEPTORS[name]).intercept()

        spec.loader.exec_module = execute_and_intercept
        return spec


sys.meta_path.insert(0, InterceptAfterImport())
faulthandler.enable(all_threads=False)  # the library reports a fault by aborting
