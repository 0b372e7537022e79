"""A procedural digital head phantom, imaged as CT and MR with a known motion and distortion."""
