"""The head workflow: MR to CT, or MR to MR."""
