"""The reductions and solves of `argand.phy.estimation.kernel_estimator`."""
