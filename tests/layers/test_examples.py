import doctest

import keras
import numpy as np
import pytest

from bcn_keras import layers, losses

PUBLIC = {name: getattr(module, name) for module in (layers, losses) for name in module.__all__}


@pytest.mark.parametrize("name", PUBLIC)
def test_its_docstring_has_an_example_that_runs(name):
    names = PUBLIC | {"keras": keras, "np": np}
    test = doctest.DocTestParser().get_doctest(PUBLIC[name].__doc__, names, name, None, None)
    failed, attempted = doctest.DocTestRunner().run(test)
    assert attempted
    assert not failed
