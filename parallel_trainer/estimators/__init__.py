"""scikit-learn estimators, which train in the caller's process and write nothing."""
