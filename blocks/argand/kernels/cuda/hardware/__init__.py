"""The model of the radios on a GPU. Its steps run one by one, outside the turbo loop's graphs."""
