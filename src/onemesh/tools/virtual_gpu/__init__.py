"""Virtual GPUs: CPU tensors that report a device such as `cuda:1`, and keep CUDA's rules.

A tensor's storage carries a label with its device (`labels.py`). One torch-function mode (`mode.py`) checks
the labels of each call's inputs and labels its outputs. So Python code above the mode sees GPUs, and all that
runs beneath it sees a CPU. `switch.py` installs the mode, and the patches for what no mode reaches.
"""

# In a child process, importing torch switches the virtual GPUs on, which imports this package's
# modules. That must not happen while one of them is half imported.
import torch  # noqa: F401
