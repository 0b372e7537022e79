"""A procedural digital liver phantom, imaged as contrast-enhanced CT and as 3D ultrasound with a known probe pose."""
