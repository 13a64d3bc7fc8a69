"""Exact answers about tiny ReLU networks: one linear program for each pattern of active neurons."""

import itertools
import math

import numpy as np
from scipy.optimize import linprog


def patterns(weights, biases):
    """For each pattern, (A, b, W, c): where A·x ≤ b, the network of `tests.nets.mlp` is W·x + c."""
    layers = [(weight.numpy(), bias.numpy()) for weight, bias in zip(weights, biases, strict=True)]
    choices = [itertools.product((0, 1), repeat=len(bias)) for _, bias in layers[:-1]]
    for pattern in itertools.product(*choices):
        (W, c), rows, limits = layers[0], [], []
        for active, (weight, bias) in zip(map(np.array, pattern), layers[1:], strict=True):
            rows.append((1 - 2 * active)[:, None] * W)
            limits.append((2 * active - 1) * c)
            W, c = weight * active @ W, weight * active @ c + bias
        yield np.concatenate(rows), np.concatenate(limits), W, c


def least(cost, A, b, bounds):
    solved = linprog(cost, A, b, bounds=bounds)
    assert solved.status in (0, 2)
    return solved.fun if solved.status == 0 else math.inf


def output_ranges(weights, biases, low, high):
    """The least and the greatest value of each output on the box [low, high]ⁿ."""
    ends = [
        [least(row, A, b, (low, high)) + shift for row, shift in zip([*W, *-W], [*c, *-c], strict=True)]
        for A, b, W, c in patterns(weights, biases)
        if least(0 * W[0], A, b, (low, high)) == 0
    ]
    lows, highs = np.min(ends, 0).reshape(2, -1)
    return lows, -highs


def regression_radius(weights, biases, x, outputs, tolerance):
    """The L∞ distance t from x to the nearest input at which an output has moved by the tolerance."""
    eye, found = np.eye(len(x)), math.inf
    for A, b, W, c in patterns(weights, biases):
        for row, shift in zip([*W, *-W], [*(c - outputs), *(outputs - c)], strict=True):
            rows = np.vstack([A, row, eye, -eye])
            on_t = np.r_[np.zeros(len(A) + 1), -np.ones(2 * len(x))]
            limits = np.r_[b, -tolerance - shift, x, -x]
            found = min(found, least(np.r_[0 * x, 1], np.c_[rows, on_t], limits, (None, None)))
    return found
