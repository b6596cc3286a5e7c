"""Recipes, and the data sets that are drawn from them."""

from argand_sim.datasets.shards import DataSet

__all__ = ["DataSet"]
