"""Singular vectors and eigenvectors are free up to sign, and low-rank sketches are random."""

import torch

from conformance.properties import defines


def gram(vectors):
    """The identity, if the columns are orthonormal. Being constant, it has no gradient to check."""
    return (vectors.mH @ vectors).detach()


def singular_triples(u, values, v):
    """Distinct singular values fix each product of a left and a right vector."""
    count = values.shape[-1]
    left, right = u[..., :count], v[..., :count].mH
    return values, (left * values.unsqueeze(-2)) @ right, left @ right, left.abs(), gram(u), gram(v)


@defines("svd")
def svd_with_v(sample, result):
    return singular_triples(*result)


@defines("linalg.svd")
def svd_with_adjoint_v(sample, result):
    u, values, vh = result
    return singular_triples(u, values, vh.mH)


@defines("linalg.eigh")
def eigenpairs(sample, result):
    values, vectors = result
    return values, (vectors * values.unsqueeze(-2)) @ vectors.mH, vectors.abs(), gram(vectors)


@defines("svd_lowrank", "pca_lowrank")
def projection(sample, result):
    """The result is the SVD of the matrix's projection on the subspace that was drawn.

    Where the matrix has no more rank than was asked for, that projection is the matrix itself.
    """
    u, values, v = result
    matrix = sample.input @ sample.args[0].mT
    shift = sample.kwargs.get("M")
    if sample.kwargs.get("center"):
        matrix = matrix - matrix.mean(-2, keepdim=True)
    if shift is None:
        return values, (u * values.unsqueeze(-2)) @ v.mH, gram(u), gram(v)
    error = u.mH @ (matrix - shift) @ v - torch.diag_embed(values)
    return error / values.amax(), gram(u), gram(v)
