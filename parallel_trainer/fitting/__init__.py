"""A fold that is the user's own function or estimator.

calling      what `fit` names, and whether it can be called as configured
handle       the `fold` that the function is given, and its rows
epochs       `fold.epochs` and `fold.log`: the history, the checkpoints, and resuming
loop_state   all that a loop has changed, as tensors and plain data
estimators   a scikit-learn estimator as such a function
predictors   calls what the function returns, and checks what that gives
surroundings what the function finds around it: seeds, threads, and the files that are its own
"""
