import numpy as np

import cobia as cb


def random(device, *shape, seed=0, dtype=cb.float32):
    values = np.random.default_rng([seed, *shape]).standard_normal(shape)
    return cb.asarray(values.astype(dtype.numpy), device=device)


def count(device, n=8):
    return cb.asarray(np.arange(n, dtype=np.float32), device=device)


def assert_close(got, expected, tolerance=1e-5):
    got, expected = (x.numpy() if isinstance(x, cb.Tensor) else np.asarray(x) for x in (got, expected))
    assert got.shape == expected.shape
    np.testing.assert_allclose(got, expected, rtol=tolerance, atol=tolerance)


def steps_of(compiled, *arguments):
    """The name of the op of each step."""
    return [step.op.partition("(")[0] for step in compiled.explain(*arguments).steps]


def counted(function):
    """`function`, and a list that grows each time that its Python code runs."""
    runs = []

    def wrapper(*args, **kwargs):
        runs.append(None)
        return function(*args, **kwargs)

    return wrapper, runs
