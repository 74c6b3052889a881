"""The GPU's kernels.

Triton keys its cache by a kernel's source and the constants that it names, but not by those that it reads
from another module. So each layout of `columns` has a folder of its own there: otherwise an upgrade that
moves a column would run kernels that were compiled for the old one.
"""

import os

import xxhash

from kvbaton.kernels import columns

_LAYOUT = repr([(name, value) for name, value in vars(columns).items() if name.isupper()])
_FOLDER = f"kvbaton-{xxhash.xxh3_64_hexdigest(_LAYOUT.encode())}"
_USUAL_ROOT = os.path.join(os.environ.get("TRITON_HOME", os.path.expanduser("~")), ".triton", "cache")
_ROOT = os.environ.get("TRITON_CACHE_DIR", _USUAL_ROOT)

if not _ROOT.endswith(_FOLDER):  # A child process inherits the setting.
    os.environ["TRITON_CACHE_DIR"] = os.path.join(_ROOT, _FOLDER)
