"""Phantoms that tests share, with their simulated images cached per process."""

from functools import cache

from pipeline.head.phantom.patient import HeadPhantom
from pipeline.head.pyramid import preprocess_head
from pipeline.liver.phantom.patient import LiverPhantom

QUICK_PHANTOM = HeadPhantom(seed=1, resolution="quick")
# Half the pixel spacing of QUICK_PHANTOM. Accuracy claims are tested on STANDARD_PHANTOM, which has clinical spacing.
QUICK_TOLERANCE_MM = 0.95
STANDARD_PHANTOM = HeadPhantom(seed=1)
LIVER_PHANTOM = LiverPhantom(seed=2)


@cache
def get_liver_view():
    """Return a simulated ultrasound view of LIVER_PHANTOM."""
    return LIVER_PHANTOM.simulate_view(spacing_mm=1.4)


@cache
def get_phantom_volume(phantom, contrast):
    """Return the simulated image of a head phantom."""
    return phantom.simulate_image(contrast)


@cache
def get_phantom_pyramid(phantom, contrast):
    """Return the preprocessed image of a head phantom."""
    modality = "CT" if contrast == "CT" else "MR"
    return preprocess_head(get_phantom_volume(phantom, contrast), modality)
