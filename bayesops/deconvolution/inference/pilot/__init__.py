"""Point estimates that a model holds fixed or starts from: genes, dispersions and loadings."""
