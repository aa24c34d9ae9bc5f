"""From the user's files and Datasets to a `Source` of rows, and to the folds that split them."""
