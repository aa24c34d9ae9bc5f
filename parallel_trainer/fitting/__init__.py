"""A fold that is the user's own function or estimator.

calling        what `fit` names, and whether it can be called as configured
handle         the `fold` that the function is given, and its rows
estimators     a scikit-learn estimator as such a function
surroundings   seeds, threads, and the files that are its own
predictors     calls what the function returns, and checks and scores what that gives

epochs         `fold.epochs` and `fold.log`: the history, the checkpoints, and resuming
loop_state     finds all that a loop has changed, through `objects`, and saves it through `encoding`
"""
