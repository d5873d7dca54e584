"""From the model and the data of `curve_fit` to residuals."""
