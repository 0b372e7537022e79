"""The preprocessed images of the head phantom."""

import pytest

from tests.support.phantoms import QUICK_PHANTOM, get_phantom_pyramid


@pytest.fixture(scope="module")
def ct():
    return get_phantom_pyramid(QUICK_PHANTOM, "CT")


@pytest.fixture(scope="module")
def t2():
    return get_phantom_pyramid(QUICK_PHANTOM, "T2")
