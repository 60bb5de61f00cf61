"""With this folder on PYTHONPATH, torch gains the simulated device in every process, as it is imported."""

import sys
from importlib.machinery import PathFinder

from simulated_cuda import event_log


class TorchFinder:
    """Loads the C++ half just before torch's `__init__` runs, and installs the Python half just after."""

    def find_spec(self, name, path, target=None):
        if name != "torch":
            return None
        spec = PathFinder.find_spec(name, path)
        import_torch = spec.loader.exec_module

        def import_with_device(module):
            from simulated_cuda import native

            native.library()
            import_torch(module)
            from simulated_cuda import bindings, kernels, libraries, nccl

            for part in (bindings, kernels, nccl, libraries):
                part.install()

        spec.loader.exec_module = import_with_device
        return spec


event_log.write("start", " ".join(sys.orig_argv))
sys.meta_path.insert(0, TorchFinder())
