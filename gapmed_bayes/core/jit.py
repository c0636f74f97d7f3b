"""JIT compilation of kernels, their cache on disk, and control of their threads."""

import atexit
import hashlib
import os
import pickletools
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import cache, wraps
from pathlib import Path
from typing import Any

import numba
from platformdirs import user_cache_path
from threadpoolctl import ThreadpoolController

from gapmed_bayes.core import atomic_io

PACKAGE_DIRECTORY = Path(__file__).parents[1]
# numba's index files hold two pickles, its version and the index. Its data files hold one.
_PICKLE_COUNTS = {".nbi": 2, ".nbc": 1}

_OPTIONS = {"error_model": "numpy", "fastmath": {"contract", "nsz"}}
_NO_WRAPPERS = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}
_CACHE_LOCK = threading.RLock()  # numba's cache directory is one setting for all threads
_BLAS_LOCK = threading.Lock()
_PROCESS_WIDE_LIMITS: list[AbstractContextManager] = []  # one for each active call of `_limit_blas_threads`


@cache
def prepare_cache_directory() -> str:
    """Return the directory for this version of the source, without any corrupt files, which numba then rebuilds."""
    directory = Path(numba.config.CACHE_DIR or user_cache_path("gapmed_bayes"), hash_source(PACKAGE_DIRECTORY))
    verify_files(directory)
    atexit.register(verify_files, directory)  # to record the checksums of what this process compiles
    return str(directory)


def hash_source(package_directory: Path) -> str:
    """Return a hash of every module. numba misses edits to the functions and constants that a kernel imports."""
    digest = hashlib.sha256()
    for path in sorted(package_directory.rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:16]


def verify_files(directory: Path) -> None:
    """Delete each cache file that differs from its recorded checksum. Record the checksum of a complete new file."""
    for path in directory.rglob("*.nb[ic]"):
        checksum_path = path.with_name(f"{path.name}.sha256")
        with suppress(OSError):  # another process may have deleted it, and the directory may be read-only
            with path.open("rb") as file:
                # numba replaces a file by renaming another, so a new version has a new inode.
                inode = str(os.fstat(file.fileno()).st_ino)
                checksum = hashlib.file_digest(file, "sha256").hexdigest()
            recorded = checksum_path.read_text().split() if checksum_path.exists() else []
            if recorded == [inode, checksum]:
                continue
            if inode in recorded or not _is_complete(path):
                path.unlink()
                checksum_path.unlink()
            else:
                atomic_io.write_bytes(checksum_path, f"{inode} {checksum}".encode())


def _is_complete(path: Path) -> bool:
    """Return whether the cache file holds the expected number of complete pickles."""
    with path.open("rb") as file:
        try:
            return all(list(pickletools.genops(file)) for _ in range(_PICKLE_COUNTS[path.suffix]))
        except ValueError:
            return False


@contextmanager
def _use_package_cache() -> Iterator[None]:
    """Set numba's cache directory to this package's, for the duration of the context."""
    with _CACHE_LOCK:
        previous_directory = numba.config.CACHE_DIR
        numba.config.CACHE_DIR = prepare_cache_directory()
        try:
            yield
        finally:
            numba.config.CACHE_DIR = previous_directory


def jit_kernel(function: Callable) -> Any:
    """Compile a function that Python calls. It is cached on disk and releases the GIL."""
    with _use_package_cache():
        return numba.njit(cache=True, nogil=True, no_cfunc_wrapper=True, **_OPTIONS)(function)


@cache
def jit_callback(function: Callable, signature: Any) -> Any:
    """Compile a function that C calls."""
    with _use_package_cache():
        return numba.cfunc(signature, cache=True, **_OPTIONS)(function)


def jit_inline(function: Callable) -> Any:
    """Compile a function that kernels call. It must not allocate, so threads share arrays without reference counts."""
    return numba.njit(_nrt=False, forceinline=True, **_NO_WRAPPERS, **_OPTIONS)(function)


def jit_allocating(function: Callable) -> Any:
    """Compile a function that kernels call, and that allocates arrays."""
    return numba.njit(**_NO_WRAPPERS, **_OPTIONS)(function)


def get_thread_count() -> int:
    """Return `NUMBA_NUM_THREADS`, which defaults to the number of cores that this process may run on."""
    return numba.config.NUMBA_NUM_THREADS


def map_in_threads[T, R](function: Callable[[T], R], items: Iterable[T]) -> list[R]:
    """Map `function` over `items` in a thread pool. Results keep their order, whatever the thread count."""
    with ThreadPoolExecutor(get_thread_count()) as pool:
        return list(pool.map(function, items))


@cache
def _get_threadpool_controller() -> ThreadpoolController:
    return ThreadpoolController()


@contextmanager
def _limit_blas_threads() -> Iterator[None]:
    """Limit BLAS to one thread, and restore the thread count when the last overlapping caller exits.

    A threadpoolctl limit restores the count that it found. That suffices where the count is thread-local, as in MKL.
    With pthreads the count is process-wide, and a second thread would find 1 and restore 1. So those limits share one
    stack, and the last caller to exit pops the limit that holds the user's count.
    """
    blas = _get_threadpool_controller().select(user_api="blas")
    with _BLAS_LOCK:
        _PROCESS_WIDE_LIMITS.append(blas.select(threading_layer="pthreads").limit(limits=1))
    try:
        # Exiting a limit also releases this thread's exclusive control of OpenBLAS, so that any thread can restore it.
        with blas.limit(limits=1):
            yield
    finally:
        with _BLAS_LOCK, _PROCESS_WIDE_LIMITS.pop():
            pass  # exiting the limit restores the count


@contextmanager
def _unwrap_keyboard_interrupt() -> Iterator[None]:
    """Re-raise a `KeyboardInterrupt` that Python wrapped in a `SystemError` while numba returned a kernel's result."""
    try:
        yield
    except SystemError as error:
        cause: BaseException | None = error
        while isinstance(cause, SystemError):
            cause = cause.__cause__
        if isinstance(cause, KeyboardInterrupt):
            raise cause from None
        raise


def with_one_blas_thread[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Decorate `function` to run with one BLAS thread.

    More threads only busy-wait on matrices this small, and would make sums depend on the number of cores.
    """

    @wraps(function)
    def call_with_limit(*args: P.args, **kwargs: P.kwargs) -> R:
        with _limit_blas_threads(), _unwrap_keyboard_interrupt():
            return function(*args, **kwargs)

    return call_with_limit
