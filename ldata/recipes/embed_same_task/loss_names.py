"""The losses that a task can have. The data module needs them too, since they decide how rows are read and drawn."""

INFONCE = "infonce"
COSINE_MSE = "cosine_mse"
MARGIN_MSE = "margin_mse"
GRADED_LOSSES = ("cosent", "angle", COSINE_MSE)  # they compare each pair's similarity with its grade
LOSSES = (INFONCE, *GRADED_LOSSES, MARGIN_MSE)
