"""Builds the FlashInfer modules that a model needs side by side, instead of one by one at first use."""

import logging
import time
from concurrent.futures import ThreadPoolExecutor, wait

from flashinfer import jit
from flashinfer.jit import env

from kvbaton.core.errors import StartupError

log = logging.getLogger(__name__)


def build(modules: dict[str, jit.JitSpec]) -> None:
    missing = {name: module for name, module in modules.items() if not module.is_compiled}
    if not missing:
        return
    log.info("compiling FlashInfer kernels into %s; this takes minutes, once", env.FLASHINFER_CACHE_DIR)
    started = time.monotonic()
    with ThreadPoolExecutor(len(missing)) as pool:
        builds = {pool.submit(module.build_and_load): name for name, module in missing.items()}
        while left := wait(builds, timeout=15).not_done:
            names = ", ".join(builds[each] for each in left)
            log.info("%.0f s: still compiling %s", time.monotonic() - started, names)
    for each, name in builds.items():
        if error := each.exception():
            raise StartupError(f"FlashInfer could not compile its {name} kernels (it needs nvcc): {error}")
