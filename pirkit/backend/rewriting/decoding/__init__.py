"""Finding, in the primitives that compute a weight from narrow codes, a decoder that a product can run in registers."""
