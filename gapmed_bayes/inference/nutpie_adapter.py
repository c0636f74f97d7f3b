"""The interface to nutpie's NUTS sampler.

The compiled log posterior is passed as a C function, so that chains never wait for the GIL.
All use of nutpie's internals is in this file; pyproject.toml bounds its version.
"""

import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import numba
import numpy as np
import nutpie
from numba import types
from numba.extending import intrinsic
from nutpie.compile_pymc import CompiledPyMCModel
from nutpie.compiled_pyfunc import from_pyfunc

from gapmed_bayes.core.errors import ModelError
from gapmed_bayes.core.jit import get_thread_count, jit_callback, jit_kernel
from gapmed_bayes.inference.compiled_log_posterior import compute_whitened_log_density
from gapmed_bayes.inference.coordinates import CoordinateTransform, transform_gradient, transform_position
from gapmed_bayes.inference.log_posterior import LogPosterior
from gapmed_bayes.inference.modes import Mode

_WARM_UP_DRAW_COUNT = 100
_STATE_BUFFER_SIZE = 4096
_NOT_FINITE = 4  # nutpie treats this return code as a divergence
# A whitened posterior takes 7 to 60 steps a draw. A chain that averages this many will never mix.
_MAX_STEPS_PER_DRAW, _STUCK_AFTER_DRAWS = 400, 60
NUTPIE_STAT_NAMES = {
    "diverging": "diverging",
    "energy": "energy",
    "lp": "logp",
    "tree_depth": "depth",
    "n_steps": "n_steps",
    "step_size": "step_size",
    "acceptance_rate": "mean_tree_accept",
}


class StuckError(ModelError):
    """The sampler's step size is too small for the chains to mix."""


def _clear_array_owners(context: Any, builder: Any, numba_type: Any, value: Any) -> Any:
    """Return `value` with its arrays' owners cleared, so that threads do not contend for their reference counts."""
    if isinstance(numba_type, types.BaseTuple):
        members = [
            _clear_array_owners(context, builder, member_type, builder.extract_value(value, i))
            for i, member_type in enumerate(numba_type)
        ]
        return context.make_tuple(builder, numba_type, members)
    if isinstance(numba_type, types.Array):
        array = context.make_array(numba_type)(context, builder, value)
        array.meminfo, array.parent = array.meminfo.type(None), array.parent.type(None)
        return array._getvalue()
    return value


@intrinsic
def _store_state(_: Any, state: Any, buffer: Any) -> Any:
    """Write `state` to `buffer`, without its arrays' owners."""

    def generate_code(context: Any, builder: Any, _: Any, values: Any) -> None:
        assert context.get_abi_sizeof(context.get_data_type(state)) <= _STATE_BUFFER_SIZE
        data = context.make_array(buffer)(context, builder, values[1]).data
        pointer = builder.bitcast(data, context.get_data_type(state).as_pointer())
        context.pack_value(builder, state, _clear_array_owners(context, builder, state, values[0]), pointer)

    return types.void(state, buffer), generate_code


@jit_kernel
def _pack_state(state: tuple) -> np.ndarray:
    """Return `state` as a byte buffer, which is valid for as long as the caller keeps `state` alive."""
    buffer = np.zeros(_STATE_BUFFER_SIZE, np.uint8)
    _store_state(state, buffer)
    return buffer


def _write_log_density(size: int, x: Any, gradient_out: Any, value_out: Any, state: Any) -> int:
    """Write the log density and its gradient at `x`, and return a status code. This is nutpie's C callback."""
    transform, priors, packed = state[0]
    value_out[0] = np.nan  # an exception would return 0, which nutpie treats as success
    value, gradient = compute_whitened_log_density(numba.carray(x, size), transform, priors, packed)
    value_out[0] = value
    for i in range(size):
        gradient_out[i] = gradient[i]
        value += gradient[i]
    return 0 if np.isfinite(value) else _NOT_FINITE


def _write_position(size: int, _: int, x: Any, position_out: Any, state: Any) -> int:
    """Write the position at the sampler's coordinates `x`. This is nutpie's C callback to expand a draw."""
    transform, _priors, _packed = state[0]
    position = transform_position(transform, numba.carray(x, size))
    for i in range(size):
        position_out[i] = position[i]
    return 0


def _draw_initial_position(size: int, seed: int) -> np.ndarray:
    return 0.7 * np.random.default_rng(seed).normal(size=size)


def _build_c_model(log_posterior: LogPosterior, transform: CoordinateTransform) -> Any:
    """Return a nutpie model that calls the compiled log posterior through C callbacks."""
    state, size = (transform, log_posterior.partition.normal_priors, log_posterior.packed), log_posterior.size
    double_pointer = types.CPointer(types.double)
    state_pointer = types.CPointer(numba.typeof(state))
    return CompiledPyMCModel(
        compiled_logp_func=jit_callback(
            _write_log_density, types.int64(types.int64, double_pointer, double_pointer, double_pointer, state_pointer)
        ),
        compiled_expand_func=jit_callback(
            _write_position, types.int64(types.int64, types.int64, double_pointer, double_pointer, state_pointer)
        ),
        initial_point_func=partial(_draw_initial_position, size),
        user_data=_pack_state(state),
        shared_data={"keep alive": state},
        shared_var_keys={},
        n_expanded=size,
        _n_dim=size,
        shape_info=(["point"], None, [(size,)]),
        _shapes={"point": (size,)},
        logp_func=None,
        expand_func=None,
        dims={},
        _coords={},
    )


def _build_python_model(log_posterior: LogPosterior, transform: CoordinateTransform, mode: Mode) -> Any:
    """Return a nutpie model that calls `log_posterior` through Python.

    Chains still run in parallel while they are in the kernel, which releases the GIL. `transform` gives the shared
    coordinates, and any sites follow `mode`'s regression on those.
    """
    shared_size, sites = log_posterior.shared_size, mode.sites
    shared_mode, site_mode = np.split(mode.position, [shared_size])

    def to_position(x: np.ndarray) -> np.ndarray:
        shared = transform_position(transform, np.array(x[:shared_size]))
        if sites is None:
            return shared
        return np.concatenate([shared, site_mode + sites.predict(shared - shared_mode, x[shared_size:])])

    def compute_log_density(x: np.ndarray) -> tuple[float, np.ndarray]:
        position = to_position(x)
        value, gradient = log_posterior(position)
        shared_gradient, site_gradient = sites.split_gradients(gradient) if sites else (gradient, gradient[:0])
        return value, np.concatenate([transform_gradient(transform, position, shared_gradient), site_gradient])

    def expand_draw(x: np.ndarray) -> dict[str, np.ndarray]:
        return {"point": to_position(x)}

    return from_pyfunc(
        log_posterior.size,
        make_logp_fn=lambda: compute_log_density,
        make_expand_fn=lambda *seeds_and_chain: expand_draw,
        expanded_dtypes=[np.dtype(float)],
        expanded_shapes=[(log_posterior.size,)],
        expanded_names=["point"],
        make_initial_point_fn=partial(_draw_initial_position, log_posterior.size),
    )


def run_chains(
    log_posterior: LogPosterior,
    mode: Mode,
    transform: CoordinateTransform,
    chains: int,
    draws: int,
    target_acceptance: float,
    rng: np.random.Generator,
    progress: Callable[[float], None],
) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """Run NUTS, and return the folded (chains, draws, size) positions and statistics under ArviZ's names."""
    build_model = _build_c_model if log_posterior.is_compiled else partial(_build_python_model, mode=mode)
    stuck = threading.Event()

    def track_progress(states: list) -> None:
        progress(sum(chain.finished_draws / chain.total_draws for chain in states) / chains)
        for chain in states:
            if chain.total_num_steps > _MAX_STEPS_PER_DRAW * max(chain.finished_draws, _STUCK_AFTER_DRAWS):
                stuck.set()

    sampler = nutpie.sample(
        build_model(log_posterior, transform),
        chains=chains,
        draws=draws,
        tune=_WARM_UP_DRAW_COUNT,
        target_accept=target_acceptance,
        seed=int(rng.integers(2**63)),
        cores=min(chains, get_thread_count()),
        save_warmup=False,
        progress_bar=False,
        blocking=False,
        progress_callback=track_progress,
    )
    trace = _wait_for_trace(sampler, stuck)
    stats = {name: trace.sample_stats[source].values for name, source in NUTPIE_STAT_NAMES.items()}
    return log_posterior.fold_signs(trace.posterior["point"].values), stats


def _wait_for_trace(sampler: Any, stuck: threading.Event) -> Any:
    """Poll `sampler` until it returns its trace, and raise a `StuckError` if `stuck` is set.

    A blocking call could not be cancelled, and would return a partial trace on Ctrl-C.
    """
    try:
        while not stuck.is_set():
            with suppress(TimeoutError):
                return sampler.wait(timeout=0.2)
        raise StuckError(
            f"The sampler is stuck: NUTS takes over {_MAX_STEPS_PER_DRAW} leapfrog steps for each draw, so the "
            "posterior is ill-conditioned. Use narrower priors on the frailty, or simplify the model."
        )
    except KeyboardInterrupt, StuckError:
        sampler.cancel()
        raise
