import math

import numpy as np
import pytest

from graphs import Net, assert_matches, load

EXACT = {
    "Exp": np.exp,
    "Log": np.log,
    "Log1p": np.log1p,
    "Expm1": np.expm1,
    "Softplus": lambda x: np.logaddexp(x, 0),
    "Tanh": np.tanh,
    "Erf": np.vectorize(math.erf),
    "Sigmoid": lambda x: 1 / (1 + np.exp(-x)),
}
SPECIAL = [0.0, -0.0, np.inf, -np.inf, np.nan, 1e-45, 1.0, 88.7, 88.8, -103.0, 3e38, -3e38]


@pytest.fixture(scope="module")
def results():
    random, net = np.random.default_rng(0), Net()
    any_bits = random.integers(0, 2**32, 100_000, np.uint32).view(np.float32)
    x = np.concatenate([any_bits, np.linspace(-110, 110, 100_001), np.linspace(-5, 5, 100_001), SPECIAL], dtype="f4")
    source = net.input(value=x)
    with load(net.model(*(getattr(net, name)(source) for name in EXACT))) as model:
        return x, dict(zip(EXACT, model.run(x), strict=True))


@pytest.mark.parametrize("name", EXACT)
def test_within_a_few_units_in_the_last_place(results, name):
    x, outputs = results
    with np.errstate(all="ignore"):
        expected = EXACT[name](x.astype(np.float64)).astype(np.float32)
    flushed = 2e-37 if name == "Sigmoid" else 3e-45
    np.testing.assert_allclose(outputs[name], expected, rtol=5 * 2.0**-23, atol=flushed)


def test_an_exponential_overflows_before_it_is_added_to():
    net = Net()
    x = net.input(value=np.float32([np.inf, 1000, 88.8, 88.7, 0]))
    assert_matches(net, [net.Sub(net.Exp(x), net.input(value=np.float32([np.inf, 3e38, 3e38, 1e38, 1])))])
