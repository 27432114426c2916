"""Programs of any size, in the shapes on which a naive compiler takes quadratic time.

Each takes a rough number of ops, and returns a function and its arguments.
"""

from itertools import pairwise

import cobia as cb


def arrays(count, *shape):
    return [cb.zeros(*shape) for _ in range(count)]


def descend(loss, parameters):
    value, gradients = cb.value_and_grad(loss)(parameters)
    for parameter, gradient in zip(parameters, gradients, strict=True):
        parameter -= 0.1 * gradient
    return value


def training(n):
    """Every activation is alive until the backward pass, and the layers differ in width."""
    widths = [8 + 37 * layer % 101 for layer in range(n // 4 + 1)]
    weights = [cb.zeros(b, a) for a, b in pairwise(widths)]

    def loss(x, weights):
        for w in weights:
            x = cb.tanh(cb.linear(x, w))
        return cb.mean(x)

    return lambda x: descend(lambda weights: loss(x, weights), weights), [cb.zeros(16, widths[0])]


def chain(n):
    def function(x):
        for _ in range(n):
            x = cb.sin(x)
        return x

    return function, arrays(1, 4)


def chain_after_a_product(n):
    def function(x, bias):
        x = x @ x
        for _ in range(n):
            x = x + bias
        return x

    return function, [cb.zeros(4, 4), cb.zeros(4)]


def writes_into_one_array(n):
    def function(x, y):
        for _ in range(n // 3):
            x += cb.softmax(x * y, 0)

    return function, arrays(2, 4)


def writes_into_slices(n):
    def function(x):
        for row in range(1, len(x)):
            x[row] = cb.softmax(x[row - 1], 0)

    return function, arrays(1, n // 2, 4)


def gradient_of_slices(n):
    def loss(x):
        y = x.clone()
        for row in range(1, len(x)):
            y[row] = y[row - 1] + cb.sin(x[row])
        return cb.sum(y)

    return cb.value_and_grad(loss), arrays(1, n // 8, 4)


def writes_into_primals_of_one_buffer(n):
    def loss(rows):
        for row in rows:
            row += 1
        return cb.sum(cb.stack(rows))

    return lambda x: cb.value_and_grad(loss)([x[row] for row in range(len(x))]), arrays(1, n // 6, 4)


def scales_after_a_product(n):
    w, scales = cb.zeros(4, 4), arrays(n, 4)

    def function(x):
        x = cb.linear(x, w)
        for scale in scales:
            x = x * scale
        return x

    return function, arrays(1, 4, 4)


def late_readers(n):
    """Each product could move down to its reader, if no write came between."""

    def function(x, *others):
        x += 1
        products = [x @ other for other in others]
        return [cb.relu(product) for product in products]

    return function, arrays(n // 2, 4, 4)


def closed_over_arrays(n):
    weights = arrays(n // 2, 4, 4)

    def function(x):
        for w in weights:
            x = x @ cb.exp(w)
        return x

    return function, arrays(1, 4, 4)


def deep_constant(n):
    w = cb.zeros(4)

    def function(x):
        constant = w
        for _ in range(n // 2):
            constant = constant + cb.sin(constant)
        return x + constant

    return function, arrays(1, 4)


def fan_out(n):
    def function(x, *others):
        shared = x + x.T
        return [(cb.rms_norm(shared, (4,), other[0]), shared * other) for other in others]

    return function, arrays(n // 2, 4, 4)


def convolutions_and_norms(n):
    layers = [(cb.zeros(4, 4, 3, 3), *(cb.ones(4) for _ in range(4))) for _ in range(n // 10)]

    def function(x):
        for w, *statistics in layers:
            x = cb.relu(cb.batch_norm(cb.conv2d(cb.pad(x, (1, 1, 1, 1)), w), *statistics) + x)
        return x

    return function, arrays(1, 1, 4, 4, 4)


def scatters(n):
    def function(table, index, x):
        for _ in range(n // 4):
            table[index] = cb.tanh(x.T)
            x = table[:2] * x
        return x

    return function, [cb.zeros(8, 2), cb.asarray([3, 5]), cb.zeros(2, 2)]


def arguments_and_results(n):
    return lambda xs: {at: -x for at, x in enumerate(xs)}, [arrays(n, 4)]


def concatenation(n):
    return lambda xs: cb.cat([-x for x in xs]), [arrays(n // 2, 4)]


PROGRAMS = [
    *(training, chain, chain_after_a_product, writes_into_one_array, writes_into_slices, gradient_of_slices),
    *(late_readers, closed_over_arrays, deep_constant, fan_out, convolutions_and_norms, scatters),
    *(arguments_and_results, concatenation, writes_into_primals_of_one_buffer, scales_after_a_product),
]
