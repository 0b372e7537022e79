"""Global search, rigid and deformable registration of any anatomy, given image pyramids, masks and parameters."""
