"""Compares Adam's moments entry by entry, however the tensors are named, ordered, split or widened."""

import numpy as np
import torch
from scipy.sparse import csr_matrix
from scipy.sparse.csgraph import maximum_bipartite_matching

_TOLERANCE = 1e-6  # a few roundings in float32
_SMALLEST = float(np.finfo(np.float32).tiny)


def triples_of(optimisers):
    """Arrays (weight, exp_avg, exp_avg_sq) for each parameter. One without a state has moments of zero."""
    triples = []
    for optimiser in optimisers:
        for weight in (one for group in optimiser.param_groups for one in group["params"]):
            state = optimiser.state.get(weight, {})
            moments = (state.get(name, torch.zeros_like(weight)) for name in ("exp_avg", "exp_avg_sq"))
            triples.append(tuple(tensor.numpy(force=True).copy() for tensor in (weight, *moments)))
    return triples


def assert_moments_kept(old, new, factors=()):
    """Each old entry has a new one of its own. Both sides are lists of (weight, exp_avg, exp_avg_sq).

    A weight may be multiplied by s, which is a power of two or such a power times one of `factors`. Its
    moments are then either both unchanged, or divided by s and s squared, as those of its gradient would be.
    Old entries whose three numbers are zero may be missing, and `new` may have any further entries.
    """
    (old, places), (new, _), factors = _entries(old), _entries(new), (1, *factors)
    assert len(old), "The old side has no entries."
    rows, columns = _candidates(old[:, 0], new[:, 0], factors)
    fits = _fit(old[rows], new[columns], factors)
    graph = csr_matrix((np.ones(fits.sum()), (rows[fits], columns[fits])), (len(old), len(new)))
    lost = np.flatnonzero(maximum_bipartite_matching(graph, perm_type="column") < 0)
    examples = [f"tensor {places[i, 0]}, entry {places[i, 1]}: {old[i].tolist()}" for i in lost[:5]]
    assert not len(lost), "\n".join([f"{len(lost)} of {len(old)} old entries are lost, such as:", *examples])


def _entries(triples):
    """A row for each entry that is not all zeros, and its tensor's number with its flat index."""
    rows, places = [np.empty((0, 3))], [np.empty((0, 2), int)]
    for number, triple in enumerate(triples):
        arrays = [torch.as_tensor(one).double().numpy(force=True) for one in triple]
        shapes = [array.shape for array in arrays]
        assert shapes == [shapes[0]] * 3, f"Tensor {number} and its moments have the shapes {shapes}."
        entries = np.stack(arrays, -1).reshape(-1, 3)
        assert np.isfinite(entries).all(), f"Tensor {number} or its moments are not finite."
        kept = np.flatnonzero(entries.any(1))
        rows.append(entries[kept])
        places.append(np.column_stack([np.full(len(kept), number), kept]))
    return np.concatenate(rows), np.concatenate(places)


def _phase(weights):
    """The fraction of the logarithm, which no power of two changes. Zeros get a value far from all others."""
    return np.where(weights == 0, -9, np.log2(np.abs(np.where(weights == 0, 1, weights))) % 1)


def _candidates(old, new, factors):
    """The indices of all pairs of weights whose ratio may be an allowed scale."""
    order = np.argsort(phases := _phase(new))
    phases, pairs = phases[order], []
    for wanted in (_phase(old * factor) + turn for factor in factors for turn in (-1, 0, 1)):
        starts, ends = (np.searchsorted(phases, wanted + margin * _TOLERANCE) for margin in (-2, 2))
        pairs += [(i, j) for i in np.flatnonzero(ends > starts) for j in order[starts[i] : ends[i]]]
    return np.array(pairs, int).reshape(-1, 2).T


@np.errstate(all="ignore")
def _fit(old, new, factors):
    is_zero = old[:, 0] == 0  # only the moments tell the scale of such a weight
    scale = np.where(is_zero, old[:, 1] / new[:, 1], new[:, 0] / old[:, 0])
    allowed = np.any([_close(scale, one * 2 ** np.log2(scale / one).round()) for one in factors], 0)
    unchanged = _close(new[:, 1:], old[:, 1:]).all(1)
    as_a_gradient = _close(new[:, 1:], old[:, 1:] / scale[:, None] ** [1, 2]).all(1)
    return (unchanged & (allowed | is_zero)) | (as_a_gradient & allowed & np.isfinite(scale) & (scale > 0))


def _close(found, expected):
    return np.isclose(found, expected, rtol=_TOLERANCE, atol=_SMALLEST)
