"""Recipes for frames with known channels, and data sets made from them."""
