import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from threadpoolctl import threadpool_limits

from gapmed_bayes.core import jit

KERNEL = """
from gapmed_bayes.core.jit import jit_kernel

@jit_kernel
def add_one(x):
    return x + 1

print(add_one(1), len(add_one.stats.cache_hits))
"""


def test_compile_cache_rebuilds_corrupt_files_and_reuses_valid_ones(tmp_path):
    (tmp_path / "script.py").write_text(KERNEL)

    def run_kernel():
        environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path / "cache")}
        return subprocess.check_output([sys.executable, tmp_path / "script.py"], env=environment, text=True).split()

    assert run_kernel() == ["2", "0"]
    for pattern in ("*.nbc", "*.nbi"):
        (path,) = tmp_path.rglob(pattern)
        os.truncate(path, path.stat().st_size // 2)
        assert run_kernel() == ["2", "0"]
    (path,) = tmp_path.rglob("*.nbc")
    path.write_bytes(path.read_bytes().replace(b"ELF", b"\0\0\0"))  # still a valid pickle
    assert run_kernel() == ["2", "0"]
    assert run_kernel() == ["2", "1"]


def test_hash_source_covers_constant_in_nested_package(tmp_path):
    (tmp_path / "a/b").mkdir(parents=True)
    hashes = set()
    for source in ("ZERO = 0", "ZERO = 1"):
        (tmp_path / "a/b/constants.py").write_text(source)
        hashes.add(jit.hash_source(tmp_path))
    assert len(hashes) == 2


def get_blas_thread_counts():
    return {pool["num_threads"] for pool in jit._get_threadpool_controller().select(user_api="blas").info()}


def test_blas_limit_persists_until_last_thread_exits():
    second_entered, first_exited = threading.Event(), threading.Event()

    @jit.with_one_blas_thread
    def run_second_thread():
        second_entered.set()
        assert first_exited.wait(20)
        return get_blas_thread_counts()

    @jit.with_one_blas_thread
    def run_first_thread(pool):
        future = pool.submit(run_second_thread)
        assert second_entered.wait(20)
        return future

    if max(expected := get_blas_thread_counts(), default=1) == 1:
        pytest.skip("BLAS has no threads to limit here.")
    with ThreadPoolExecutor(1) as pool:
        future = run_first_thread(pool)
        first_exited.set()
        assert future.result() == {1}
        assert get_blas_thread_counts() == expected


def test_blas_limit_is_restored_after_error_in_nested_call():
    @jit.with_one_blas_thread
    def raise_at_depth(depth):
        assert get_blas_thread_counts() <= {1}
        return raise_at_depth(depth - 1) if depth else 1 / 0

    with threadpool_limits(2, user_api="blas"):
        expected = get_blas_thread_counts()
        with pytest.raises(ZeroDivisionError):
            raise_at_depth(1)
        assert get_blas_thread_counts() == expected
