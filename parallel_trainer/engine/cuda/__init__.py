"""What a process needs in order to compute on a GPU, with the same bits every time."""
