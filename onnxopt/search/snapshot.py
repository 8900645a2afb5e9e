"""The former name of VariantBuilder."""

from onnxopt.search.variants import VariantBuilder

Snapshot = VariantBuilder
