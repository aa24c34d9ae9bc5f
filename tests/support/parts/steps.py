"""Transformers for `data.preprocess`."""

import os

import numpy as np
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.compose import make_column_transformer
from sklearn.decomposition import PCA
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, TargetEncoder


def encoded_and_rotated(components=3):
    columns = make_column_transformer((TargetEncoder(), ["site"]), remainder=SimpleImputer())
    return make_pipeline(columns, PCA(components))


def passing_text_on():
    return make_column_transformer((SimpleImputer(), ["age"]), remainder="passthrough")


class Centred(TransformerMixin, BaseEstimator):
    """It also takes the mean of the rows that it is given, which would carry one set of rows into another."""

    def fit(self, x, y=None):
        with open("fits.txt", "a") as file:  # noqa: PTH123
            file.write(f"{os.getpid()}\n")
        self.mean_ = np.mean(x, axis=0)
        return self

    def transform(self, x):
        return x - (self.mean_ + x.mean(axis=0)) / 2


def _noisy(x):
    return x + np.random.default_rng().normal(size=x.shape)


def _shorter(x):
    return x[1:]


def faulty(kind):
    functions = {"lambda": lambda x: x, "noise": _noisy, "fewer rows": _shorter}
    return FunctionTransformer(functions[kind]) if kind in functions else kind
