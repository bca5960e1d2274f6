"""Function transformations: `grad`, `jacobian` and `vmap`, and what is built on them."""
