"""`octavo bench`: one Linear at a time, ours beside bf16 and the peers, in one process."""
