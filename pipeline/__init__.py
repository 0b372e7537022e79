"""Image processing and registration on arrays and geometry. All lengths are in mm, in LPS patient coordinates."""
